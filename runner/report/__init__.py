"""Compares the runs of a sweep: a ranked table, one HTML file and a W&B Report. Nothing here needs torch."""
