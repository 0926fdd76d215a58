# @package _global_
algo:
  lr: 5.0e-4
  minibatch_size: 256
  hidden: [128, 128]
  initial_std: 0.6

total_frames: 1_000_000
collector:
  num_envs: null
  preferred_envs: 8
  frames_per_batch: 2048
