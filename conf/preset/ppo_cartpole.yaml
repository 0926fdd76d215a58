# @package _global_
algo:
  lr: 1.0e-2
  lmbda: 0.97
  epochs: 5
  entropy_coef: 0.02
  minibatch_size: 512

total_frames: 65_536
collector:
  num_envs: 16
  frames_per_batch: 1024
