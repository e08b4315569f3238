"""Decides what each step holds. Nothing here does I/O, or reads a clock."""
