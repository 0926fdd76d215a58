# @package _global_
# A fifth of the paper's updates, at a higher rate. `preset=none` gives the paper's rate and pace.
algo:
  lr: 1.0e-3
  lr_schedule: linear
  init_random_frames: 10_000
  updates_per_frame: 0.2

total_frames: 1_000_000
collector:
  preferred_envs: 8
