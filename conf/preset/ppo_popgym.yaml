# @package _global_
algo:
  lr: 2.0e-3
  epochs: 4
  lmbda: 0.8
  minibatch_size: 512
  entropy_coef: 0.003
  hidden: [128]
  activation: relu
  recurrent: gru
  recurrent_size: 128

total_frames: 1_000_000
collector:
  num_envs: null
  preferred_envs: 32
  frames_per_batch: 4096
