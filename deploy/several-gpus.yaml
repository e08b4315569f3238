# yaml-language-server: $schema=deployment.schema.json
# Two unequal GPUs in a pipeline. They take every block's attention, and then as many experts as fit.
version: 1
model: {source: Qwen3-30B-A3B-Q4_0.gguf, context: 32768}
workers:
  - {name: large, kind: cuda, device: 0, memory: 12GiB}  # Leaves the rest of the card to others.
  - {name: small, kind: cuda, device: 1, memory: 6GiB}
placement:
  # profile: experts.json  # From `numoe status --save-profile`. The most used experts then get the room.
  rules:  # The first match wins.
    - {layers: 0-1, experts: all, workers: [large]}
    - {layers: 2, experts: 0-31, workers: [CPU]}
