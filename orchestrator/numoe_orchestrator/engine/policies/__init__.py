"""The decoding policies. Each follows `DecodingPolicy` in sequence.py."""
