# @package _global_
algo:
  lr: 2.0e-3
  gamma: 0.98
  target_update_interval: 50
  minibatch_size: 128
  embedding_size: 32
  hidden: [64, 64]
  init_random_frames: 1024
  reward_scale: 0.1
  policy_checkpoints: false  # one episode's return says more about its start than about the policy

total_frames: 6400
collector:
  frames_per_batch: 64
