# @package _global_
# Hopper to 2,400 in the least wall time: a narrower TD7, with fewer and smaller updates.
defaults:
  - override /algo: td7
  - override /env: hopper
  - override /logger: none

algo:
  hidden: [192, 192]
  embedding_size: 128
  minibatch_size: 128
  updates_per_frame: 0.5
  policy_checkpoints: false

total_frames: 1_000_000
collector:
  num_envs: 2
  frames_per_batch: 64
eval:
  every_frames: 10_000
  target_return: 2400
