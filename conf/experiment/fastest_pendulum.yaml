# @package _global_
# Pendulum to -200 in the least wall time: SAC's preset, with smaller updates, a higher rate and quicker targets.
defaults:
  - override /algo: sac
  - override /env: pendulum
  - override /logger: none

algo:
  lr: 5.0e-3
  tau: 0.05
  minibatch_size: 64
  init_random_frames: 512

total_frames: 20_480
collector:
  num_envs: 8
eval:
  every_frames: 512
  target_return: -200
