"""The C library's threads, memory and programs, which every backend uses."""
