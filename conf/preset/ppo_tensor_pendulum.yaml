# @package _global_
algo:
  lr: 5.0e-3
  gamma: 0.9
  epochs: 4
  minibatch_size: 4096

total_frames: 983_040
collector:
  num_envs: 2048
  frames_per_batch: 32768
