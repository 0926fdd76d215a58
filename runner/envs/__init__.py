"""Opening and inspecting the env of a run, and what a checkpoint keeps of it."""
