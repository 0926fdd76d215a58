# @package _global_
algo:
  lr: 3.0e-3
  gamma: 0.98
  n_step: 3
  tau: 0.05
  minibatch_size: 1024
  hidden: [64, 64]
  init_random_frames: 65536
  updates_per_frame: 0.0009765625  # four for each step of the envs
  reward_scale: 0.1
  initial_alpha: 0.1

total_frames: 819_200
collector:
  num_envs: 4096
  frames_per_batch: 16384
