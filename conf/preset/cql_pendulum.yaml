# @package _global_
algo:
  lr: 2.0e-3
  lr_schedule: cosine
  gamma: 0.98
  tau: 0.02
  minibatch_size: 128
  hidden: [64, 64]
  reward_scale: 0.1
  initial_alpha: 0.1
  conservative_weight: 0.01
  sampled_actions: 2

total_frames: 8_000
