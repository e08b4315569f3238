"""The ports: gRPC, HTTP with a module for each API, and the metrics."""
