"""The CPU backend, which runs operations on the C library's kernels."""
