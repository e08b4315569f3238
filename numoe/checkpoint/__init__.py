"""Reads a checkpoint's files: their settings, and where each tensor lies. It knows nothing of model families."""
