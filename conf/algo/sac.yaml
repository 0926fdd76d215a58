# @package _global_
algo:
  _target_: runner.algorithms.sac.SAC
  lr: 3.0e-4
  actor_lr: null
  critic_lr: null
  critic_warmup_frames: null
  lr_schedule: constant
  betas: null
  weight_decay: 0.0
  max_grad_norm: null
  gamma: 0.99
  n_step: 1  # the rewards in a target
  tau: 0.005  # how far a target network moves at each of its updates
  minibatch_size: 256
  init_random_frames: 5000  # collected at random before the first update
  updates_per_frame: 1.0  # the same under every collector
  dataset_fraction: 0.5  # with dataset=: the share of each minibatch that is demonstrations
  initial_alpha: 1.0  # the entropy temperature
  learn_alpha: true  # false: it stays there
  target_entropy: null  # null: -1 for each action
  normalize_observations: false
  reward_scale: 1.0  # multiplies rewards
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
    capacity: 1_000_000  # in steps; it grows to hold an offline dataset
    sampler: uniform  # uniform, without_replacement or prioritized
    alpha: 0.6  # the exponent of priorities
    beta: 0.4  # that of importance weights, which rises to 1
    frame_stack: 1  # the frames in a stacked observation, of which only one is then stored
    on_disk: false  # map it from files in the run folder
    on_device: true  # keep a tensor env's replay, or a copy of large observations, on the learner's device
    hindsight: null  # for a goal env: future or final
    hindsight_fraction: 0.8  # of the samples, which get a goal that their episode achieved

total_frames: 1_000_000
collector:
  num_envs: null
  frames_per_batch: 64
