"""Turns a request into sequences, and their tokens into a reply."""
