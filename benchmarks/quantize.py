"""quantize.py IN.gguf OUT.gguf TYPE does what llama-quantize does. It runs in the peer's environment."""

import ctypes
import sys

import llama_cpp

if __name__ == "__main__":
    source, target, kind = sys.argv[1:]
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    options.allow_requantize = True
    sys.exit(llama_cpp.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(options)))
