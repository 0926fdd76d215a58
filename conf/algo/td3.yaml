# @package _global_
algo:
  _target_: runner.algorithms.td3.TD3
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
  exploration_noise: 0.1  # the standard deviation, where -1 to 1 spans the bounds
  target_noise: 0.2  # the same for the target's action
  target_noise_clip: 0.5  # the limit of that noise
  policy_delay: 2  # updates of the critics for each of the actor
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
