"""The graph of operations. A model builds it, the planner costs it, and a backend records it."""
