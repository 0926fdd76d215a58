"""Compares the runs of a sweep: tables, one HTML file, a paper's files and a W&B Report. Needs no torch."""
