# @package _global_
algo:
  lr: 3.0e-3
  gamma: 0.98
  n_step: 3
  tau: 0.02
  minibatch_size: 128
  hidden: [16]
  critic_hidden: [32]
  init_random_frames: 1024

total_frames: 6400
