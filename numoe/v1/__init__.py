"""The gRPC stubs, which `make proto` generates from proto/numoe/v1."""
