# @package _global_
algo:
  lr: 2.0e-3
  gamma: 0.98
  minibatch_size: 128
  hidden: [64, 64]
  critic_hidden: [64, 64]
  init_random_frames: 1024
  reward_scale: 0.1
  initial_alpha: 0.1

total_frames: 12_800
