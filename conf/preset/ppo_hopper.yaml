# @package _global_
algo:
  lr: 1.0e-3
  minibatch_size: 256

total_frames: 1_000_000
collector:
  num_envs: null
  preferred_envs: 16
  frames_per_batch: 4096
