"""numoe against natively built llama.cpp: the same file and threads, taking turns. Prints Markdown."""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import footprint
from benchmarks.workshop import HERE, Workshop, output_of, say
from numoe.checkpoint import Checkpoint, open_checkpoint

NUMOE = Path(sys.executable).with_name("numoe")
MODELS = ["granite-Q4_0", "granite-Q4_K_M", "granite-Q8_0", "qwen3-8"]
TESTS = ("pp", "tg")  # Both engines default to 512 prompt tokens, and 128 generated ones.
MEMORY_CONTEXT = 4096

Setting = tuple[str, ...]
Speeds = dict[str, float]


def active(checkpoint: Checkpoint) -> tuple[float, float]:
    """The weights that a prompt's token multiplies, and the bytes that a generated one reads."""
    config, tensors = checkpoint.config, checkpoint.tensors
    blocks = [
        (t, config.top_k / config.experts if len(t.shape) == 3 else 1)
        for n, t in tensors.items()
        if n.startswith("blk.")
    ]
    output = tensors.get("output.weight") or tensors["token_embd.weight"]
    return sum(math.prod(t.shape) * part for t, part in blocks), output.file_bytes + sum(
        t.file_bytes * part for t, part in blocks
    )


def cache_bytes(checkpoint: Checkpoint, tokens: int) -> int:
    c = checkpoint.config
    return tokens * c.layers * c.kv_heads * c.head_size * 2 * 2


@dataclass
class Comparison:
    shop: Workshop
    threads: int
    rounds: int
    flags: Setting  # numoe's

    def speed_rows(self, name: str, depths: list[int]) -> Iterator[list[str]]:
        model = self.shop.model(name)
        checkpoint, best = open_checkpoint(model), self._best_settings(model)
        weights, size = active(checkpoint)
        for depth in depths:
            # Filling a long context takes llama.cpp minutes, so it gets one turn for each setting.
            settings = {
                (*repack, *flash)
                for repack in {s[:1] if "--no-repack" in s else () for s in best.values()}
                for flash in ((), ("--no-flash",))
            }
            ours: list[Speeds] = []
            theirs: list[Speeds] = []
            limits = []
            for _ in range(1 if depth else self.rounds):
                limits.append(self.shop.limits(self.threads))
                ours.append(self._speeds((NUMOE, "bench", "--json", "-m", model, *self.flags), depth, 3))
                runs = [self._peer(model, setting, depth) for setting in (settings if depth else set(best.values()))]
                theirs.append({test: max(run[test] for run in runs) for test in TESTS})
            ceilings = {
                "pp": median(limit["int8_gop_s"] for limit in limits) * 1e9 / (2 * weights),
                "tg": median(limit["read_gb_s"] for limit in limits)
                * 1e9
                / (size + cache_bytes(checkpoint, depth + 64)),
            }
            row = [name, str(depth)]
            for test in TESTS:
                a, b = (median(run[test] for run in runs) for runs in (ours, theirs))
                row += [f"{a:.1f}", f"{b:.1f}", f"**{a / b:.2f}x**", f"{a / ceilings[test]:.0%}"]
            yield row

    def memory_row(self, name: str) -> list[str]:
        model = self.shop.model(name)
        prompt = " 1" * (MEMORY_CONTEXT // 2 - 16)  # Two tokens each, and generation fills the rest.
        run = (NUMOE, "run", "-m", model, "-t", self.threads, *self.flags, "-no-cnv", "--ignore-eos")
        peak = footprint.peak_memory(*run, "-c", MEMORY_CONTEXT, "-p", prompt)
        file, cache = model.stat().st_size, cache_bytes(open_checkpoint(model), MEMORY_CONTEXT)
        return [name, *(f"{size / 1e6:.0f}" for size in (file, cache, peak, peak - file - cache))]

    def start_row(self, name: str) -> list[str]:
        model = self.shop.model(name)
        ours: list[float] = []
        theirs: list[float] = []
        run = (NUMOE, "run", "-m", model, "-t", self.threads, *self.flags, "-no-cnv", "-p", "Hello", "-n", 1)
        peer = (self.shop.peer_python, HERE / "peer.py", model, "-t", self.threads, "--first-token")
        for _ in range(self.rounds):
            for times, command in ((ours, run), (theirs, peer)):
                footprint.warm_up_for(model)
                times.append(footprint.seconds_to_first_output(*command))
        return [name, f"{median(ours):.1f}", f"{median(theirs):.1f}", f"**{median(ours) / median(theirs):.2f}**"]

    def _best_settings(self, model: Path) -> dict[str, Setting]:
        settings = [(*repack, *flash) for repack in ((), ("--no-repack",)) for flash in ((), ("--no-flash",))]
        trials = {setting: self._peer(model, setting, 0) for setting in settings}
        say(f"{model.stem}: llama.cpp gave {trials}")
        return {test: max(trials, key=lambda setting: trials[setting][test]) for test in TESTS}

    def _peer(self, model: Path, setting: Setting, depth: int) -> Speeds:
        return self._speeds((self.shop.peer_python, HERE / "peer.py", model, *setting), depth, 1)

    def _speeds(self, command: tuple[object, ...], depth: int, repetitions: int) -> Speeds:
        result = json.loads(output_of(*command, "-t", self.threads, "-d", depth, "-r", repetitions))
        return {test: result[test] for test in TESTS}


def print_table(title: str, columns: list[str], rows: Iterator[list[str]]) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|---|{'---:|' * (len(columns) - 1)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=MODELS, help="granite-TYPE or qwen3-LAYERS")
    parser.add_argument("--depths", nargs="+", type=int, default=[0, 4096])
    parser.add_argument("--start", nargs="*", default=["qwen3-24"], help="models to time from exec to the first token")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("-t", "--threads", type=int, help="default: one for each core")
    parser.add_argument("--avx2", action="store_true", help="hold both engines to AVX2")
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build" / "bench", help="for models and the peer")
    parser.add_argument("--peer", type=Path, help="a Python that has llama-cpp-python, instead of building one")
    args = parser.parse_args()

    shop = Workshop(args.folder, "avx2" if args.avx2 else "native", args.peer)
    for name in (*args.models, *args.start):
        shop.model(name)
    flags = ("--isa", "avx2") if args.avx2 else ()
    machine = json.loads(output_of(NUMOE, "doctor", "--json", *flags))
    comparison = Comparison(shop, args.threads or sum(node["cores"] for node in machine["nodes"]), args.rounds, flags)
    limits = shop.limits(comparison.threads)
    print(f"{machine['cpu']}, {comparison.threads} threads, {machine['isa']}. ", end="")
    print(f"Limits: {limits['read_gb_s']} GB/s of reads, {limits['int8_gop_s']} GOP/s of int8.")

    columns = [
        "Model",
        "Context",
        *(c for test in ("Prompt", "Generation") for c in (test, "llama.cpp", "Ratio", "Of limit")),
    ]
    print_table(
        "Tokens a second:", columns, (row for name in args.models for row in comparison.speed_rows(name, args.depths))
    )
    columns = ["Model", "File", "KV cache", "Peak", "The rest"]
    print_table(f"MB of memory, with {MEMORY_CONTEXT} tokens:", columns, map(comparison.memory_row, args.models))
    columns = ["Model", "numoe", "llama.cpp", "Ratio"]
    print_table("Seconds from exec to the first token:", columns, map(comparison.start_row, args.start))


if __name__ == "__main__":
    main()
