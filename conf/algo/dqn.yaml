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
  dataset_fraction: 0.5  # with dataset=: the share of each minibatch that is demonstrations
  double: true
  dueling: false
  target_update_interval: 256
  epsilon_start: 1.0
  epsilon_end: 0.05
  epsilon_frames: 20_000
  normalize_observations: false
  reward_scale: 1.0
  clip_reward: false
  hidden: [256, 256]
  residual: false
  norm: null
  activation: relu
  encoder: auto  # for pictures and grids: auto, mlp or cnn
  network:
    _target_: null
  replay:
    capacity: 1_000_000
    sampler: uniform
    alpha: 0.6
    beta: 0.4
    frame_stack: 1
    on_disk: false
    on_device: true  # for an env whose tensors are on the learner's device
    hindsight: null  # for a goal env: future or final
    hindsight_fraction: 0.8  # of the samples, which get a goal that their episode achieved

total_frames: 200_000
collector:
  num_envs: null
  frames_per_batch: 64
