# @package _global_
# A quarter of the paper's updates. `preset=none` gives the paper's pace.
algo:
  lr: 1.0e-3
  lr_schedule: linear
  init_random_frames: 25_000
  updates_per_frame: 0.25

total_frames: 1_000_000
collector:
  preferred_envs: 8
