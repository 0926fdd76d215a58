# @package _global_
# The paper's counts of the simulator's steps, at the suite's action repeat of 2.
algo:
  init_random_frames: 5000

total_frames: 500_000
