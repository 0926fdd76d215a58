# @package _global_
# CartPole solved in the least wall time: its native vector env, fewer frames, and nothing else to do.
defaults:
  - override /algo: ppo
  - override /env: cartpole
  - override /logger: none

total_frames: 40_960
env:
  backend: native
eval:
  every_frames: 0
