"""What every GPU backend shares: recording, weights, streaming and hand-offs."""
