# @package _global_
algo:
  lr: 1.0e-3
  lr_schedule: linear
  n_step: 5
  hidden: [64, 64]
  minibatch_size: 128
  target_update_interval: 64
  epsilon_frames: 10_000
  normalize_observations: true
  reward_scale: 0.1

total_frames: 150_000  # some seeds first reach the goal after 30,000
collector:
  frames_per_batch: 256
