# Workers read the learner's own storage.
strategy: shared
