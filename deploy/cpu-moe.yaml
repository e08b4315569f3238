# yaml-language-server: $schema=deployment.schema.json
# Attention on one GPU, and the routed experts packed for AMX on every socket.
# In llama.cpp's words: -ngl 99 --cpu-moe --no-host
version: 1
model: {source: Qwen3-30B-A3B-Q4_0.gguf, context: 32768}
workers:  # With no CPU worker listed, there is one for each NUMA node.
  - {name: gpu0, kind: cuda, device: 0}
placement:
  gpu_layers: all
  cpu_moe: true  # or N, to keep only the first N blocks' experts on the CPUs
  no_host: true  # false keeps the file's layout, and streams the experts to the GPU for long prompts
