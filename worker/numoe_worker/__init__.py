"""A worker: one process that runs its stages and shards of a plan. The orchestrator starts it."""
