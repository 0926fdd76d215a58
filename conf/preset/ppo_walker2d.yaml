# @package _global_
algo:
  lr: 5.0e-4
  minibatch_size: 256
  initial_std: 0.5

total_frames: 1_000_000
collector:
  num_envs: null
  preferred_envs: 16
  frames_per_batch: 2048
