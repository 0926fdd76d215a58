# @package _global_
# mjlab's own settings for its Cartpole tasks.
algo:
  lr: 1.0e-3
  lr_schedule: adaptive
  max_grad_norm: 1.0
  epochs: 5
  minibatch_size: 2048
  value_coef: 1.0
  entropy_coef: 0.01
  normalize_observations: false
  normalize_rewards: false
  activation: elu
  actor_observations: [actor]
  critic_observations: [critic]

total_frames: 761_856
collector:
  num_envs: 256
  frames_per_batch: 8192
eval:
  episodes: 256
