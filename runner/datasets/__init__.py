"""Datasets to learn from: the folders that recording and `write_dataset` make, and local Minari datasets."""

from runner.datasets.episodes import write_dataset
from runner.datasets.loading import load_dataset
from runner.datasets.writer import DatasetWriter

__all__ = ["DatasetWriter", "load_dataset", "write_dataset"]
