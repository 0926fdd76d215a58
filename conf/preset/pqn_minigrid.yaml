# @package _global_
algo:
  lr: 1.0e-3
  lmbda: 0.9
  epochs: 4
  minibatch_size: 256
  epsilon_frames: 50_000
  epsilon_end: 0.1
  hidden: [128]

total_frames: 1_000_000
collector:
  num_envs: 16
  frames_per_batch: 1024
