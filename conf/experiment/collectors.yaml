# @package _global_
# Which collector and strategy is best? Add env=... or algo=... to ask about your own task.
# `central` needs multisync, so its six jobs under the other collectors are recorded as refused.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      collector: single,multisync,multiasync
      weights: shared,snapshot,central,copy
      seed: 0,1,2
