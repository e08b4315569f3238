"""All that differs between operating systems. No other Python code asks which one it runs on.

Each module here names what it offers, and takes that from the module of the same name in `linux` or `windows`.
"""
