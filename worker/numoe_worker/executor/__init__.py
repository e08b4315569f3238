"""Loads what a plan gives to one worker, and runs steps on any backend."""
