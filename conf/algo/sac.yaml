# @package _global_
algo:
  _target_: runner.algorithms.sac.SAC
  lr: 3.0e-4
  actor_lr: null
  critic_lr: null
  critic_warmup_frames: null  # after init_from with a new critic: how long the actor waits; null: by the run's size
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
  dataset_fraction: 0.5  # with dataset=: the share of each minibatch that is demonstrations
  initial_alpha: 1.0
  learn_alpha: true
  target_entropy: null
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

total_frames: 1_000_000
collector:
  num_envs: null
  frames_per_batch: 64
