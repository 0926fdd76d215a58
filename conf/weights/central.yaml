# Workers only step envs; the learner's process runs the policy for them all.
strategy: central
