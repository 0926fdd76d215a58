"""Where the policy runs: in each worker, or in the learner's process for them all."""
