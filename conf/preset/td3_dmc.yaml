# @package _global_
algo:
  tau: 0.01
  n_step: 3
  exploration_noise: 0.2
  init_random_frames: 2500

total_frames: 500_000  # a million of the simulator's steps
