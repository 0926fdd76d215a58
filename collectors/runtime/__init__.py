"""What the collectors need of the process: devices, memory, files, seeds and imports."""
