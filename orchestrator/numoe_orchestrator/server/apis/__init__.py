"""The HTTP APIs that clients already speak. Each translates to one GenerateRequest, and from its pieces."""
