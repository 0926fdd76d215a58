# @package _global_
algo:
  _target_: runner.algorithms.td7.TD7
  lr: 3.0e-4
  actor_lr: null
  critic_lr: null
  critic_warmup_frames: null
  lr_schedule: constant
  betas: null
  weight_decay: 0.0
  max_grad_norm: null
  gamma: 0.99
  n_step: 1
  target_update_interval: 250  # updates between copies to the targets and the fixed embeddings
  minibatch_size: 256
  init_random_frames: 25_000
  updates_per_frame: 1.0
  dataset_fraction: 0.5
  exploration_noise: 0.1
  target_noise: 0.2
  target_noise_clip: 0.5
  policy_delay: 2
  min_priority: 1.0  # smaller TD errors all get this priority, and the Huber loss is linear beyond it
  policy_checkpoints: true  # updates wait while episodes assess the policy, and the best so far is evaluated
  assessment_episodes: 20  # the most that one policy plays; the worst of them is its score
  short_assessment_updates: 750_000  # until then, an assessment is one episode
  reset_weight: 0.9  # the score to beat is lowered by this factor when assessments become long
  max_assessment_frames: 50_000  # a policy with no worse episode by then is kept, so that training goes on
  normalize_observations: false
  reward_scale: 1.0
  clip_reward: false
  embedding_size: 256  # of the state and state-action embeddings, and of the layer that is joined to them
  hidden: [256, 256]
  actor_hidden: null
  critic_hidden: null
  residual: false
  norm: null
  activation: elu
  actor_activation: relu  # the actor's; `activation` is that of the embeddings and the critics
  actor_observations: null
  critic_observations: null
  encoder: auto
  network:
    _target_: null
  replay:
    capacity: 1_000_000
    sampler: prioritized
    alpha: 0.4
    beta: 0.0  # unused, as TD7's loss needs no importance weights
    frame_stack: 1
    on_disk: false
    on_device: true
    hindsight: null
    hindsight_fraction: 0.8

total_frames: 1_000_000
collector:
  num_envs: null
  frames_per_batch: 1  # so that updates come between two episodes, and the next can assess their result
