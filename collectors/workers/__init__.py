"""Where the stepping loop runs, and who waits for whom."""
