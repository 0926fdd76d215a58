"""A Hydra application that trains with `collectors` and logs to Weights & Biases."""
