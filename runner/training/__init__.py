"""`train()`: building a run, and the loop that drives it."""
