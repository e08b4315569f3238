"""The flags of `numoe serve`, which other commands share, and from which the file's `serve` section is made."""
