"""Loads a worker's share of a plan, and runs steps on any backend."""
