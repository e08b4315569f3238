"""The running workers: starts them, watches them, and runs steps on them."""
