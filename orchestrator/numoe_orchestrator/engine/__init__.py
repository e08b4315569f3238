"""The step loop, and the scheduler that fills each step."""
