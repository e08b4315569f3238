"""The groups of flags that several commands have. This imports nothing that is slow."""

from argparse import ArgumentParser
from pathlib import Path

from numoe_orchestrator.config.choices import GPU_KINDS, ISAS, QUANTISATIONS, ROPE_SCALINGS, SPLITS
from numoe_orchestrator.config.flags.parsing import (
    StoreCacheType,
    address,
    api_keys,
    cpu_mask,
    cpu_range,
    layer_count,
    number,
    positive_or_default,
    text,
)


def add_model_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("-m", "--model", type=text, help="a GGUF file, a Hugging Face folder, or a hub name")
    add("-hf", "-hfr", "--hf-repo", type=text, metavar="OWNER/NAME[:TYPE]", help="a GGUF on the hub (default: Q4_K_M)")
    add("-hff", "--hf-file", type=text, metavar="FILE", help="one file of that repository")
    add("-hft", "--hf-token", type=text, metavar="TOKEN", help="default: HF_TOKEN")
    add("--offline", action="store_true", help="use only what has been downloaded")
    add("-f", "--file", type=Path, metavar="YAML", help="a deployment file; flags override it")


def add_placement_flags(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    add = parser.add_argument_group("placement").add_argument
    add("-t", "--threads", type=number(-1), metavar="N", help="threads in all (default: one for each core)")
    add("-tb", "--threads-batch", type=number(-1), metavar="N", help="threads for prompts and batches (default: -t)")
    add("-Cr", "--cpu-range", type=cpu_range, default=(), metavar="LO-HI", help="the CPUs that the threads may use")
    add("-C", "--cpu-mask", type=cpu_mask, default=(), metavar="HEX", help="the same as a mask; the two add up")
    add(
        "-c",
        "--ctx-size",
        type=number(0),
        metavar="N",
        help="tokens of KV cache (default: the model's length, or what fits)",
    )
    add("-ub", "--ubatch-size", type=number(1), metavar="N", help="rows in a step (default: 2048)")
    add("-b", "--batch-size", type=number(1), metavar="N", help="a cap on -ub")
    add(
        "--cpu-workers",
        type=number(1, 64),
        metavar="N",
        help="divide the cores among N workers (default: one a NUMA node)",
    )
    add(
        "--numa",
        type=str.lower,
        choices=("distribute", "isolate", "numactl"),
        help="all nodes, the current one, or those inherited (default)",
    )
    add("--quantize", type=str.lower, choices=QUANTISATIONS, help="for safetensors (default: q8_0)")
    add(
        "--isa",
        type=str.lower,
        choices=ISAS,
        metavar="ISA",
        help=f"{', '.join(ISAS)} (default: NUMOE_ISA, or the best)",
    )

    add("--split", type=str.lower, choices=("auto", *SPLITS), help="how CPU workers divide a layer (default: auto)")
    add("-nr", "--no-repack", dest="repack", action="store_const", const=False, help="map the file, and do not pack it")
    add("--repack", action="store_const", const=True, help="pack it, which is the default")
    add("--expert-profile", metavar="FILE", help="from --save-profile: puts the most used experts on the GPU")
    add(
        "-ctk",
        "--cache-type-k",
        action=StoreCacheType,
        metavar="TYPE",
        help="of cached keys: f16 (default), q8_0, q4_0",
    )
    add("-ctv", "--cache-type-v", action=StoreCacheType, metavar="TYPE", help="the same for values")
    add("-mm", "--mmproj", type=text, metavar="FILE", help="the image encoder (default: one that came with the model)")
    add("--no-mmproj", dest="mmproj", action="store_const", const=False, help="load no image encoder")
    add("--image-max-tokens", type=number(1, 4096), metavar="N", help="the most for one image (default: 2048)")
    add("--swa-full", action="store_const", const=True, help="never free the pages that a sliding window has left")
    add("--connect-timeout", type=number(0), default=0, metavar="SECONDS", help="to wait for remote workers to start")

    _add_change_flags(parser)
    _add_gpu_flags(parser)
    _add_draft_flags(parser)
    add_tls_flags(parser)


def _add_change_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("changes to the model").add_argument
    add("--lora", "--lora-scaled", type=text, action="append", metavar="FILE[:SCALE]", help="a LoRA adapter in GGUF")
    add("--override-kv", type=text, action="append", metavar="KEY=TYPE:VALUE", help="replaces a key of the GGUF file")
    add("--rope-scaling", type=str.lower, choices=ROPE_SCALINGS, help="default: the model's own, or linear")
    add("--rope-scale", type=positive_or_default, metavar="X", help="makes the context so many times as long")
    add("--rope-freq-scale", type=positive_or_default, metavar="X", help="the same, as 1 / X")
    add("--rope-freq-base", type=positive_or_default, metavar="X", help="default: the model's")
    add("--yarn-orig-ctx", type=number(0), metavar="N", help="the length that the model was first trained for")
    add("--yarn-attn-factor", type=positive_or_default, metavar="X", help="a further factor on rotated values")
    add("--yarn-beta-slow", type=positive_or_default, metavar="X", help="default: 1")
    add("--yarn-beta-fast", type=positive_or_default, metavar="X", help="default: 32")


def _add_gpu_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("GPU placement (default: whatever fits, attention first)").add_argument
    add("--gpu", type=str.lower, choices=(*GPU_KINDS, "none"), help="default: the best that works")
    add(
        "-ngl",
        "--n-gpu-layers",
        "--gpu-layers",
        type=layer_count,
        metavar="N",
        help="the output layer and the last N-1 blocks",
    )
    add("-cmoe", "--cpu-moe", action="store_true", help="keep routed experts on the CPU")
    add("-ncmoe", "--n-cpu-moe", type=number(0), metavar="N", help="the same for blocks 0 to N-1")
    add(
        "-ot",
        "--override-tensor",
        type=text,
        action="append",
        metavar="REGEX=TARGET",
        help="TARGET is CPU, CUDA0 or a worker",
    )
    add("--expert-cache", metavar="SIZE|auto|0", help="memory on each GPU for the CPU's most recently used experts")
    add("--moe-cache-mib", dest="expert_cache", type=lambda mib: f"{mib}MiB", metavar="N", help="the same, in MiB")
    add("-ts", "--tensor-split", metavar="N,N", help="each GPU's proportion of the blocks")
    add("--no-host", "--amx", action="store_const", const=True, help="pack the CPU's weights")
    add(
        "--host-buffers",
        dest="no_host",
        action="store_const",
        const=False,
        help="stream them to the GPU for long steps",
    )
    add("--offload-rows", type=number(1), metavar="N", help="the shortest step that streams")


def _add_draft_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group(
        "draft tokens (default: looked up in the text so far, where that pays)"
    ).add_argument
    add("--mtp", action="store_const", const=True, help="insist on multi-token prediction (default: where it fits)")
    add("--no-mtp", dest="mtp", action="store_const", const=False, help="do not load the blocks for it")
    add("-md", "--model-draft", type=text, metavar="MODEL", help="a small model, or an mtp file, that drafts too")
    add("-hfd", "--hf-repo-draft", type=text, metavar="OWNER/NAME[:TYPE]", help="the same, as a GGUF on the hub")
    add("-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft", type=layer_count, metavar="N", help="its -ngl")
    add("-cmoed", "--cpu-moe-draft", action="store_true", help="its --cpu-moe")
    add("-ncmoed", "--n-cpu-moe-draft", type=number(0), metavar="N", help="its --n-cpu-moe")
    add(
        "--draft-max",
        "--draft",
        "--draft-n",
        type=number(0),
        default=16,
        metavar="N",
        help="the most draft tokens in a step; 0 is off (default: 16)",
    )
    add(
        "--draft-min",
        "--draft-n-min",
        type=number(0, 63),
        default=0,
        metavar="N",
        help="the fewest draft tokens, whatever they cost",
    )


def add_tls_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("TLS, with PEM files (default: NUMOE_TLS_CERT and so on)").add_argument
    add(
        "--tls-cert",
        "--ssl-cert-file",
        metavar="FILE",
        help="for the ports that this opens, and those that ask for one",
    )
    add("--tls-key", "--ssl-key-file", metavar="FILE", help="its key")
    add("--tls-ca", metavar="FILE", help="calls to the service or to workers use TLS, and trust this")
    add("--tls-client-ca", metavar="FILE", help="callers must have a certificate that this has signed")


def add_opt_out_flag(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--insecure-no-auth", action="store_true", help="listen beyond loopback with no token or mutual TLS"
    )


def add_key_flags(parser: ArgumentParser, help_text: str) -> None:
    add = parser.add_argument
    add("--api-key", type=api_keys, action="extend", metavar="KEY,KEY", help=help_text)
    add("--api-key-file", type=Path, metavar="FILE", help="the same, with a key on each line")


def add_client_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--grpc", type=address, metavar="HOST:PORT", help="default: 127.0.0.1:50051")
    parser.add_argument("-m", "--model", type=text, default="", metavar="NAME", help="which of the service's models")
    add_tls_flags(parser)


def add_save_profile_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--save-profile", type=Path, metavar="FILE", help="write how often each expert was used")
