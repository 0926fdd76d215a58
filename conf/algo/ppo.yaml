# @package _global_
algo:
  _target_: runner.algorithms.ppo.PPO  # the algorithm's class
  lr: 3.0e-4  # the learning rate
  actor_lr: null  # null: lr. An encoder or memory that the critic shares learns at this rate
  critic_lr: null  # null: lr
  critic_warmup_frames: null  # after init_from with a new critic: how long the actor waits; null: by the run's size
  lr_schedule: linear  # constant, linear, cosine or cosine_to_half, over total_frames; for PPO also adaptive
  optimizer: adam  # adam, or rmsprop: Adam with no momentum and a decay of 0.99
  betas: null  # Adam's; null: [0.9, 0.999]
  weight_decay: 0.0  # AdamW's, which spares the temperature
  max_grad_norm: 0.5  # null: no clipping
  gamma: 0.99  # the discount
  estimator: gae  # gae, td_lambda, td0, td1 or vtrace
  lmbda: 0.95  # the lambda of GAE and of lambda-returns
  epochs: 10  # passes over each batch
  minibatch_size: 64  # samples in one optimiser step
  clip: 0.2  # how far the probability ratio may be from 1
  clip_schedule: constant  # as lr_schedule
  target_kl: null  # an update stops after an epoch above this; or it steers lr_schedule=adaptive
  value_coef: 0.5  # the weight of the critic's loss
  entropy_coef: 0.0  # the weight of the entropy bonus
  max_policy_lag: 4  # steps chosen more updates ago than this are skipped
  normalize_advantages: true  # over the whole batch
  normalize_observations: true  # by running statistics, kept in the policy; not images, flags or choices
  normalize_rewards: true  # by the size of the discounted returns so far
  clip_reward: false  # learn from rewards clamped to [-1, 1]; reported returns are not
  hidden: [64, 64]  # the sizes of the MLP's layers
  actor_hidden: null  # null: hidden
  critic_hidden: null  # null: hidden
  residual: false  # each size in hidden is a block, which adds to a stream as wide as the first
  norm: null  # null, layer (before each activation) or batch (renormalisation before each linear layer)
  activation: tanh  # tanh, relu, elu, gelu or silu
  initial_std: 1.0  # of Gaussian actions, where -1 to 1 spans the bounds
  tanh_mean: false  # a tanh keeps the Gaussian's mean inside the bounds, as in a clone
  recurrent: null  # null, lstm or gru; gradients flow through one batch's steps
  recurrent_size: 64  # of the memory
  actor_observations: null  # the entries of a Dict that the actor sees; null: all
  critic_observations: null  # the same for the critic
  encoder: auto  # for pictures and grids: auto, mlp or cnn
  network:
    _target_: null  # an encoder of your own

total_frames: 1_000_000
collector:
  num_envs: 8
  frames_per_batch: 2048
