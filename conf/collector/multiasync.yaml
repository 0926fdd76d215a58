# Worker processes go on collecting while the learner trains.
kind: multiasync
