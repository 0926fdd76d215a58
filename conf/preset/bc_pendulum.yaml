# @package _global_
algo:
  lr: 1.0e-2
  hidden: [64, 64]
  activation: silu

total_frames: 5000
