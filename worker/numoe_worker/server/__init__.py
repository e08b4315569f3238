"""The `Worker` gRPC service."""
