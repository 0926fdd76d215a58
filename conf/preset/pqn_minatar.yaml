# @package _global_
# The settings of Gallici et al. (2025), over half as many frames.
algo:
  epsilon_frames: 500_000
  hidden: [128]

total_frames: 5_000_000
