# @package _global_
algo:
  lr: 3.0e-3
  epochs: 3
  minibatch_size: 512
  entropy_coef: 0.01
  hidden: [64]
  activation: relu

total_frames: 5_000_000
collector:
  num_envs: 64
  frames_per_batch: 4096
