# @package _global_
algo:
  _target_: runner.algorithms.dqn.DQN
  lr: 5.0e-4
  lr_schedule: constant
  betas: null
  weight_decay: 0.0
  max_grad_norm: 10.0
  gamma: 0.99
  n_step: 1
  tau: 1.0
  minibatch_size: 64
  init_random_frames: 1024
  updates_per_frame: 0.25
  dataset_fraction: 0.5
  double: true  # the online network chooses the target's action
  dueling: false  # separate heads for value and advantage
  target_update_interval: 256  # updates between two copies to the target networks
  epsilon_start: 1.0  # the exploration rate at first
  epsilon_end: 0.05  # and at last
  epsilon_frames: 20_000  # the frames over which it falls
  normalize_observations: false
  reward_scale: 1.0
  clip_reward: false
  hidden: [256, 256]
  residual: false
  norm: null
  activation: relu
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

total_frames: 200_000
collector:
  num_envs: null
  frames_per_batch: 64
