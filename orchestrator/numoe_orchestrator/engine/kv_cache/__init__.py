"""Decides which pages and recurrent states hold each sequence."""
