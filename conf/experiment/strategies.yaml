# @package _global_
# All four weight strategies, under the one collector that can also run the policy centrally.
defaults:
  - override /collector: multisync
  - override /hydra/launcher: basic  # one job at a time, so that each is timed with the machine to itself

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      weights: shared,snapshot,central,copy
      seed: 0,1,2
