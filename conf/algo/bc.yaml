# @package _global_
# Offline: one frame is one update, and frames_per_batch of them make a step of the training loop.
algo:
  _target_: runner.algorithms.bc.BC
  lr: 1.0e-3
  lr_schedule: cosine
  betas: null
  weight_decay: 0.0
  max_grad_norm: null
  minibatch_size: 256
  held_out_fraction: 0.1  # of the episodes, which are not learned from and give loss/held_out
  normalize_observations: true
  hidden: [256, 256]
  residual: false
  norm: null
  activation: relu
  initial_std: 0.3  # of continuous actions, in half-widths of their range; it is not learned
  tanh_mean: true  # a tanh keeps the mean of bounded actions inside the bounds, so that SAC and TD3 can take it over
  actor_observations: null
  encoder: auto
  network:
    _target_: null
  replay:
    capacity: 1  # it grows to hold the dataset
    sampler: uniform
    alpha: 0.6
    beta: 0.4
    frame_stack: 1
    on_disk: false
    on_device: false
    hindsight: null
    hindsight_fraction: 0.8

total_frames: 20_000
collector:
  num_envs: null
  frames_per_batch: 100
