# @package _global_
# Young and Tian (2019), with Adam, and an update every fourth frame on a larger minibatch.
algo:
  lr: 2.5e-4
  minibatch_size: 128
  init_random_frames: 5000
  target_update_interval: 250
  epsilon_end: 0.1
  epsilon_frames: 100_000
  hidden: [128]
  replay:
    capacity: 100_000

total_frames: 5_000_000
collector:
  num_envs: 16
