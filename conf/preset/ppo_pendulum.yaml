# @package _global_
algo:
  lr: 1.0e-3
  gamma: 0.9
  minibatch_size: 256

total_frames: 100_000
collector:
  num_envs: 8
  frames_per_batch: 2048
