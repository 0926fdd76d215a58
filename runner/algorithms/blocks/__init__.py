"""The parts that the algorithms share. Speed lives here, so that the losses can stay plain."""
