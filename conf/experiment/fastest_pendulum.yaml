# @package _global_
# Pendulum to -200 in the least wall time: TD7's preset, with fewer, smaller updates at a higher rate.
defaults:
  - override /algo: td7
  - override /env: pendulum
  - override /logger: none

algo:
  lr: 5.0e-3
  target_update_interval: 16
  minibatch_size: 64
  updates_per_frame: 0.5

total_frames: 20_480
collector:
  num_envs: 8
eval:
  every_frames: 1024
  target_return: -200
