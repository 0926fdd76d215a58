# @package _global_
# Which collector and weight strategy is best? Add env=... or algo=... to ask about your own task.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      collector: single,multisync,multiasync
      weights: shared,snapshot,copy
      seed: 0,1,2
