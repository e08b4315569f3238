"""The CPU backend: records operations for the C library, and holds the memory that they name."""
