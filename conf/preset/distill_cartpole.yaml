# @package _global_
algo:
  lr: 5.0e-3
  hidden: [64]
  recurrent_size: 32

total_frames: 51_200
collector:
  num_envs: 32
  frames_per_batch: 512
