# @package _global_
algo:
  lr: 1.0e-3
  lmbda: 0.95
  epochs: 4
  epsilon_end: 0.1
  epsilon_frames: 30_000
  normalize_observations: true
  normalize_rewards: true
  hidden: [64, 64]

total_frames: 150_000
collector:
  num_envs: 16
  frames_per_batch: 1024
