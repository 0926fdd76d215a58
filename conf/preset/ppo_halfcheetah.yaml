# @package _global_
algo:
  lr: 5.0e-4
  gamma: 0.98
  lmbda: 0.92
  minibatch_size: 256
  hidden: [128, 128]
  activation: relu
  initial_std: 0.37

total_frames: 1_000_000
collector:
  num_envs: null
  preferred_envs: 16
  frames_per_batch: 2048
