# @package _global_
algo:
  lr: 1.0e-3
  gamma: 0.98
  lmbda: 0.8
  epochs: 10
  minibatch_size: 256
  clip_schedule: linear

total_frames: 100_000
collector:
  num_envs: 8
  frames_per_batch: 512
