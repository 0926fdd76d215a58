# @package _global_
# Once every episode is whole, no reward steers the policy, and it drifts until it fails. So the entropy
# bonus keeps some failures in view, and no running statistics move it after the rate has fallen.
algo:
  lr: 5.0e-3
  lr_schedule: linear
  entropy_coef: 0.03
  normalize_observations: false

total_frames: 153_600
collector:
  num_envs: 16
  frames_per_batch: 2048
