"""The platform layer on Linux. Its docstrings say what each function does on every system."""
