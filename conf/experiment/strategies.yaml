# @package _global_
# All four weight strategies, under the one collector that can also run the policy centrally.
defaults:
  - override /collector: multisync

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      weights: shared,snapshot,central,copy
      seed: 0,1,2
