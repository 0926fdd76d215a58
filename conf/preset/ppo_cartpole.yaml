# @package _global_
algo:
  lr: 3.0e-3
  epochs: 5
  entropy_coef: 0.01
  minibatch_size: 256
  clip_schedule: linear

total_frames: 100_000
collector:
  num_envs: 8
  frames_per_batch: 512
