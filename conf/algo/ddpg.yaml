# @package _global_
algo:
  _target_: runner.algorithms.ddpg.DDPG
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
  init_random_frames: 5000
  updates_per_frame: 1.0
  dataset_fraction: 0.5
  exploration_noise: 0.1
  normalize_observations: false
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
    on_device: true
    hindsight: null
    hindsight_fraction: 0.8

total_frames: 1_000_000
collector:
  num_envs: null
  frames_per_batch: 64
