# @package _global_
total_frames: 1_000_000
collector:
  num_envs: 4
  frames_per_batch: 2048
