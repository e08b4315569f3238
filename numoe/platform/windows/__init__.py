"""The platform layer on Windows. Its docstrings say only what differs from Linux."""
