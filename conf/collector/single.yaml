# The envs step in the learner's process.
kind: single
