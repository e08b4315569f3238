"""Words that both flags and files take. `--help` needs them, so this module imports nothing."""

ISAS = ("amx", "avx512-vnni", "avx512", "avx-vnni", "avx2", "sse4", "neon", "portable")
GPU_KINDS = ("cuda", "webgpu")  # The preferred backend comes first.
QUANTISATIONS = ("none", "q8_0", "q4_0")
CACHE_TYPES = ("f16", "q8_0", "q4_0")
ROPE_SCALINGS = ("none", "linear", "yarn")
REASONING_FORMATS = ("auto", "none", "deepseek", "deepseek-legacy")
SPLITS = ("width", "experts", "layers")
POOLINGS = ("mean", "last", "cls", "rank")
