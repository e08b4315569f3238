"""Carries rows between workers."""
