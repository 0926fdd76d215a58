"""Breaks real runs at seeded moments, and checks what is left. See `python -m scripts.chaos --help`."""
