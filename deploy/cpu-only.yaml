# yaml-language-server: $schema=deployment.schema.json
# numoe serve -f deploy/cpu-only.yaml
version: 1
model:
  source: ibm-granite/granite-3.1-1b-a400m-instruct  # or a GGUF file, or a Hugging Face folder
  quantize: q8_0  # only for safetensors
  context: 8192   # tokens of KV cache, shared by all requests
workers:  # One worker takes all the cores. On several sockets, list one for each.
  - {name: cpu0, kind: cpu}
serve:
  grpc: 127.0.0.1:50051
  http: 127.0.0.1:8080
