"""What a run measures: its episodes, its updates and its time."""
