"""The ports that a service listens on."""
