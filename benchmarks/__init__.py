"""Compares numoe with llama.cpp. `make bench` runs compare.py."""
