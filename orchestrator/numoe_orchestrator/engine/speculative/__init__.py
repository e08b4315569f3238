"""Speculative decoding: where draft tokens come from, and when they pay."""
