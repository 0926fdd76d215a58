# @package _global_
algo:
  lr: 2.0e-3
  lr_schedule: linear
  gamma: 0.98

total_frames: 150_000
collector:
  num_envs: 8
  frames_per_batch: 128
