"""A worker: one process that runs its stages and shares of a plan. The orchestrator starts it."""
