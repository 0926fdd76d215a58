# @package _global_
algo:
  lr: 5.0e-3
  gamma: 0.95
  epochs: 4
  minibatch_size: 16384

total_frames: 3_932_160
collector:
  num_envs: 4096
  frames_per_batch: 65536
