"""Runs a sweep's jobs side by side on this machine, under Hydra's joblib launcher."""
