# Worker processes fill each batch together, then wait for the learner.
kind: multisync
