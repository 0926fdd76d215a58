"""One file for each algorithm, and in `blocks` the bases and the mathematics that they share."""
