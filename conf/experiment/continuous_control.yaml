# @package _global_
# The off-policy algorithms for continuous actions, each with its preset, on three seeds.
defaults:
  - override /env: pendulum

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo: ddpg,td3,sac
      seed: 0,1,2
