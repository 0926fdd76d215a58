# @package _global_
algo:
  _target_: runner.algorithms.pqn.PQN
  lr: 5.0e-4
  lr_schedule: linear
  betas: null
  weight_decay: 0.0
  max_grad_norm: 10.0
  gamma: 0.99
  lmbda: 0.65
  epochs: 2
  minibatch_size: 128
  epsilon_start: 1.0
  epsilon_end: 0.05
  epsilon_frames: 100_000
  max_policy_lag: 4
  normalize_observations: false
  normalize_rewards: false
  clip_reward: false
  hidden: [128, 128]
  residual: false
  norm: layer
  activation: relu
  encoder: auto
  network:
    _target_: null

total_frames: 1_000_000
collector:
  num_envs: 128
  frames_per_batch: 4096
