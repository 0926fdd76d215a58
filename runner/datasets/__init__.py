"""Datasets for offline training: the folders that `record=` writes, and local Minari datasets."""

from runner.datasets.loading import load_dataset
from runner.datasets.writer import DatasetWriter

__all__ = ["DatasetWriter", "load_dataset"]
