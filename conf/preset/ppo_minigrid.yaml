# @package _global_
algo:
  lr: 1.0e-3
  epochs: 4
  minibatch_size: 256
  entropy_coef: 0.01
  normalize_rewards: false
  hidden: [64]

total_frames: 1_000_000
collector:
  num_envs: 16
  frames_per_batch: 1024
