# @package _global_
algo:
  _target_: runner.algorithms.distill.Distill
  teacher: null  # a run folder, or a checkpoint in one, whose deterministic actions the student learns
  lr: 1.0e-3
  lr_schedule: linear
  betas: null
  weight_decay: 0.0
  max_grad_norm: 1.0
  epochs: 4
  minibatch_size: 256
  max_policy_lag: 4
  normalize_observations: true
  hidden: [256, 256]
  residual: false
  norm: null
  activation: relu
  initial_std: 0.3  # of continuous actions, in half-widths of their range; it is not learned
  tanh_mean: true  # a tanh keeps the mean of bounded actions inside the bounds, so that SAC and TD3 can take it over
  recurrent: null
  recurrent_size: 64
  actor_observations: null
  encoder: auto
  network:
    _target_: null

total_frames: 1_000_000
collector:
  num_envs: 32
  frames_per_batch: 1024
