# @package _global_
# Which collector and weight strategy is best? Add env=... or algo=... to ask about your own task.
defaults:
  - override /hydra/launcher: basic  # one job at a time, so that each is timed with the machine to itself

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      collector: single,multisync,multiasync
      weights: shared,snapshot,copy
      seed: 0,1,2
