# @package _global_
algo:
  lr: 2.0e-3
  lr_schedule: cosine
  gamma: 0.98
  tau: 0.02
  minibatch_size: 256
  hidden: [64, 64]
  reward_scale: 0.1
  expectile: 0.9
  inverse_temperature: 30.0

total_frames: 12_000
