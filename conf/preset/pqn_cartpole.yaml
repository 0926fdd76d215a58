# @package _global_
algo:
  lr: 2.0e-3
  lr_schedule: cosine
  lmbda: 0.95
  epochs: 4
  minibatch_size: 256
  epsilon_end: 0.2
  epsilon_frames: 40_000
  normalize_observations: true
  normalize_rewards: true
  hidden: [64, 64]

total_frames: 300_000
collector:
  num_envs: 32
  frames_per_batch: 2048
