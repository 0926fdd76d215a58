# @package _global_
total_frames: 100_000
collector:
  num_envs: 64
  frames_per_batch: 2048
algo:
  lr: 3.0e-3
  epochs: 4
  minibatch_size: 256
  entropy_coef: 0.2
  normalize_rewards: false
  hidden: [128, 128]
  activation: relu
  encoder: mlp
eval:
  episodes: 200
  num_envs: 20
