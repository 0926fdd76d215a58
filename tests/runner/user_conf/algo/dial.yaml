# @package _global_
algo:
  _target_: tests.runner.user_code.Dial
  mishap: null
  mishap_at: 0
  peak: 1000

total_frames: 200
log_every_frames: 10
env:
  id: tests.runner.user_code:Ladder-v0
eval:
  episodes: 2
collector:
  num_envs: 2
  frames_per_batch: 10
