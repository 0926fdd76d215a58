# @package _global_
algo:
  _target_: runner.algorithms.reinforce.Reinforce
  lr: 3.0e-3
  actor_lr: null
  critic_lr: null
  critic_warmup_frames: null
  lr_schedule: constant
  optimizer: adam
  betas: null
  weight_decay: 0.0
  max_grad_norm: 0.5
  gamma: 0.99
  estimator: td1
  lmbda: 1.0
  value_coef: 0.5
  entropy_coef: 0.0
  max_policy_lag: 4
  normalize_advantages: true
  normalize_observations: true
  normalize_rewards: true
  clip_reward: false
  hidden: [64, 64]
  actor_hidden: null
  critic_hidden: null
  residual: false
  norm: null
  activation: tanh
  initial_std: 1.0
  tanh_mean: false
  recurrent: null
  recurrent_size: 64
  baseline: true  # subtract a learned value from the return
  actor_observations: null
  critic_observations: null
  encoder: auto
  network:
    _target_: null

total_frames: 500_000
collector:
  num_envs: 4
  frames_per_batch: 2048
