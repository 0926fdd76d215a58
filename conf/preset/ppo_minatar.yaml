# @package _global_
# Tuned on Breakout.
algo:
  lr: 2.0e-3
  lmbda: 0.8
  epochs: 2
  minibatch_size: 256
  entropy_coef: 0.03
  hidden: [64]
  norm: layer
  activation: relu

total_frames: 5_000_000
collector:
  num_envs: 64
  frames_per_batch: 4096
