"""What runs a graph's operations: the CPU, or a GPU."""
