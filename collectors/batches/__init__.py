"""The layout of a batch, and the memory that it lives in."""
