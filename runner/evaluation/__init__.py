"""Loading a trained policy, scoring it, recording a video of it, and exporting it."""
