"""quantize.py IN.gguf OUT.gguf TYPE: what llama-quantize does. Runs in the peer's environment."""

import ctypes
import sys

import llama_cpp as lc

if __name__ == "__main__":
    source, target, kind = sys.argv[1:]
    options = lc.llama_model_quantize_default_params()
    options.ftype = getattr(lc, f"LLAMA_FTYPE_MOSTLY_{kind}")
    options.allow_requantize = True
    sys.exit(lc.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(options)))
