"""Fuzzes each parser with atheris. See __main__.py."""
