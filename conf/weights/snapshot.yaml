# Workers take up a published, versioned snapshot between rollouts.
strategy: snapshot
