# @package _global_
algo:
  lmbda: 0.94
  epochs: 4

total_frames: 1_000_000
collector:
  num_envs: 16
  frames_per_batch: 4096
