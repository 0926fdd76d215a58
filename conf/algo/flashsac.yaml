# @package _global_
algo:
  _target_: runner.algorithms.flashsac.FlashSAC
  lr: 3.0e-4
  actor_lr: null
  critic_lr: null
  critic_warmup_frames: null
  lr_schedule: cosine_to_half
  betas: null
  weight_decay: 0.0
  max_grad_norm: null
  gamma: 0.99
  n_step: 1
  tau: 0.01
  minibatch_size: 512
  init_random_frames: 10_000
  updates_per_frame: 1.0
  dataset_fraction: 0.5
  policy_delay: 2
  initial_alpha: 0.01
  learn_alpha: true
  target_entropy: null
  target_std: 0.15  # with no target_entropy, the target is the entropy of a Gaussian this wide
  max_noise_steps: 16  # the most steps for which an env keeps its exploration noise; 1 is SAC's noise
  noise_steps_exponent: 2.0  # noise is kept for n steps with a chance in proportion to n ** -exponent
  bins: 101  # the number of values in a critic's distribution
  max_value: 5.0  # the bins span from minus this to this
  normalize_rewards: true  # scale rewards so that discounted returns stay within max_value
  normalize_observations: false
  reward_scale: 1.0  # normalize_rewards cancels it
  clip_reward: false
  hidden: [128, 128]  # one residual block for each size, four times as wide inside
  actor_hidden: null
  critic_hidden: [256, 256]
  residual: true  # FlashSAC takes no other value
  norm: batch  # FlashSAC takes no other value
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
