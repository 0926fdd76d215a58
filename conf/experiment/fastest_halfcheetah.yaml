# @package _global_
# HalfCheetah to SAC's published 9,535 in the least wall time: a narrow TD7, with few updates at a high rate.
defaults:
  - override /algo: td7
  - override /env: halfcheetah
  - override /logger: none

algo:
  lr: 1.0e-3
  target_update_interval: 100
  minibatch_size: 128
  updates_per_frame: 0.25
  policy_checkpoints: false
  normalize_observations: true
  reward_scale: 0.3
  embedding_size: 128
  hidden: [128, 128]

total_frames: 1_000_000
collector:
  num_envs: 8
  frames_per_batch: 256
eval:
  every_frames: 10_000
  target_return: 9535
