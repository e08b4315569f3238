# numoe serve -f deploy/cpu-only.yaml
# With no list of workers, there is one for each NUMA node, with one thread for each core.
version: 1
model:
  source: ibm-granite/granite-3.1-1b-a400m-instruct  # or a GGUF file, or a Hugging Face folder
  quantize: q8_0  # only for safetensors
  context: 8192   # tokens of KV cache, shared by all requests
serve:
  grpc: 127.0.0.1:50051
  http: 127.0.0.1:8080
