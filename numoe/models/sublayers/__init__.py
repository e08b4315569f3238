"""What blocks are made of. Each is a small value with its own sizes, which names its tensors and builds its graph."""
