"""Envs of every kind, behind the one interface that the stepping loop uses."""
