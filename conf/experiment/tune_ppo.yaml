# @package _global_
# Optuna searches PPO's learning rate and epochs for the best return on a short budget.
# It needs the sweep extra. Add seed=0,1,2 to score each trial by a mean, and
# hydra.sweeper.pruner=median to stop the poor ones early.
defaults:
  - override /algo: ppo
  - override /hydra/sweeper: optuna

total_frames: 20000
eval:
  every_frames: 4096

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    params:
      algo.lr: tag(log, interval(1e-4, 1e-2))
      algo.epochs: range(2, 20)
