"""The time in which llama.cpp scales and encodes an image of random pixels. Runs in the peer's environment.

Prints one JSON object with the seconds, and the number of tokens that the image has become.
"""

import argparse
import ctypes
import json
import random
import time
from typing import Any

import llama_cpp
from llama_cpp import mtmd_cpp


def encode_image(context: Any, width: int, height: int) -> int:
    """Returns the image's tokens."""
    pixels = (ctypes.c_uint8 * (3 * width * height)).from_buffer_copy(random.randbytes(3 * width * height))
    bitmaps = (mtmd_cpp.mtmd_bitmap_p_ctypes * 1)(mtmd_cpp.mtmd_bitmap_init(width, height, pixels))
    marker = mtmd_cpp.mtmd_default_marker()
    text = mtmd_cpp.mtmd_input_text(text=marker, text_len=len(marker), parse_special=True)
    chunks = mtmd_cpp.mtmd_input_chunks_init()
    if mtmd_cpp.mtmd_tokenize(context, chunks, ctypes.byref(text), bitmaps, 1):
        raise SystemExit("mtmd_tokenize failed")
    tokens = 0
    for index in range(mtmd_cpp.mtmd_input_chunks_size(chunks)):
        chunk = mtmd_cpp.mtmd_input_chunks_get(chunks, index)
        if mtmd_cpp.mtmd_input_chunk_get_type(chunk) == mtmd_cpp.MTMD_INPUT_CHUNK_TYPE_IMAGE:
            if mtmd_cpp.mtmd_encode_chunk(context, chunk):
                raise SystemExit("mtmd_encode_chunk failed")
            tokens += mtmd_cpp.mtmd_input_chunk_get_n_tokens(chunk)
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("mmproj")
    parser.add_argument("width", type=int)
    parser.add_argument("height", type=int)
    parser.add_argument("-t", type=int, default=2, help="threads")
    parser.add_argument("--no-flash", action="store_true", help="turn flash attention off")
    args = parser.parse_args()

    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(args.model.encode(), llama_cpp.llama_model_default_params())
    params = mtmd_cpp.mtmd_context_params_default()
    params.n_threads = args.t
    params.flash_attn_type = 0 if args.no_flash else 1
    context = mtmd_cpp.mtmd_init_from_file(args.mmproj.encode(), model, params)
    if not context:
        raise SystemExit(f"llama.cpp could not load {args.mmproj}")
    started = time.perf_counter()
    tokens = encode_image(context, args.width, args.height)
    print(json.dumps({"seconds": time.perf_counter() - started, "tokens": tokens}))


if __name__ == "__main__":
    main()
