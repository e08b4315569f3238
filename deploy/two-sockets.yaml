# yaml-language-server: $schema=deployment.schema.json
# Each socket holds a slice of every expert and half of the attention heads, in its own memory.
version: 1
model: ibm-granite/granite-3.1-1b-a400m-instruct
workers:
  - {name: socket0, kind: cpu, numa_node: 0}
  - {name: socket1, kind: cpu, numa_node: 1}
placement:
  split: width
