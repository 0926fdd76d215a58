# @package _global_
# Hopper to 2,400 in the least wall time: a tiny TD7, with few updates at a high rate. Its return is unsteady.
defaults:
  - override /algo: td7
  - override /env: hopper
  - override /logger: none

algo:
  lr: 2.0e-3
  n_step: 3
  target_update_interval: 50
  minibatch_size: 128
  init_random_frames: 10_000
  updates_per_frame: 0.25
  policy_checkpoints: false
  normalize_observations: true
  reward_scale: 0.3
  embedding_size: 32
  hidden: [64, 64]

total_frames: 1_000_000
collector:
  num_envs: 8
  frames_per_batch: 256
eval:
  every_frames: 5000
  target_return: 2400
