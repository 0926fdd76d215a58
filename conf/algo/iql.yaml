# @package _global_
# Offline: one frame is one update, and frames_per_batch of them make a step of the training loop.
algo:
  _target_: runner.algorithms.iql.IQL
  lr: 3.0e-4
  actor_lr: null
  critic_lr: null
  critic_warmup_frames: null
  lr_schedule: constant
  betas: null
  weight_decay: 0.0
  max_grad_norm: null
  gamma: 0.99
  n_step: 1
  tau: 0.005
  minibatch_size: 256
  expectile: 0.7  # of the value's regression
  inverse_temperature: 3.0  # of the advantage's weights
  max_weight: 100.0  # the limit of those weights
  normalize_observations: true
  reward_scale: 1.0
  clip_reward: false
  hidden: [256, 256]
  actor_hidden: null
  critic_hidden: null
  residual: false
  norm: null
  activation: relu
  actor_observations: null
  critic_observations: null
  encoder: auto
  network:
    _target_: null
  replay:
    capacity: 1_000_000
    sampler: uniform
    alpha: 0.6
    beta: 0.4
    frame_stack: 1
    on_disk: false
    on_device: false  # a dataset stays on the host,
    hindsight: null  # and keeps its goals
    hindsight_fraction: 0.8

total_frames: 1_000_000
collector:
  num_envs: null
  frames_per_batch: 100
