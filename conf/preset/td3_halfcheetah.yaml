# @package _global_
algo:
  init_random_frames: 25_000

total_frames: 1_000_000
