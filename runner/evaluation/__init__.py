"""Loading a trained policy, scoring it and filming it."""
