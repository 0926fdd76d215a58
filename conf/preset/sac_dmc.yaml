# @package _global_
algo:
  lr: 1.0e-3
  tau: 0.01
  initial_alpha: 0.1
  init_random_frames: 2500

total_frames: 500_000  # a million of the simulator's steps
