"""Models as lists of sublayers, the families that put those together, and the reading of both from a checkpoint."""
