"""The orchestrator: plans a deployment, starts its workers, schedules steps and serves clients."""
