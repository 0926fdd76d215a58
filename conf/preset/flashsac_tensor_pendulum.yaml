# @package _global_
algo:
  lr: 5.0e-3
  gamma: 0.98
  n_step: 3
  tau: 0.05
  minibatch_size: 512
  hidden: [16]
  critic_hidden: [32]
  init_random_frames: 65536
  updates_per_frame: 0.001953125  # eight for each step of the envs

total_frames: 1_228_800
collector:
  num_envs: 4096
  frames_per_batch: 16384
