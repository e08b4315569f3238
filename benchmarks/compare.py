"""numoe against natively built llama.cpp: the same file and threads, taking turns. Prints Markdown."""

import argparse
import itertools
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import footprint, serving
from benchmarks.report import table_lines
from benchmarks.workshop import HERE, Workshop, output_of, say
from numoe.checkpoint import Checkpoint, open_checkpoint

NUMOE = Path(sys.executable).with_name("numoe")
MODELS = ["granite-Q4_0", "granite-Q4_K_M", "granite-Q8_0", "qwen3-8", "qwen35-8", "gptoss-4", "deepseek2-6"]
SPLIT_MODELS = ["granite-Q4_K_M", "qwen3-8", "qwen3-8-Q4_K_M"]
SPLIT_ROUNDS = 5
BATCH_MODELS, BATCH = ["granite-Q4_0", "qwen3-8"], ("--parallel", "16", "-p", "0", "-n", "64")
TESTS = ("pp", "tg")  # Both engines default to 512 prompt tokens, and 128 generated ones.
MEMORY_CONTEXT = 4096

REPACK, FLASH = ("", "--no-repack"), ("", "--no-flash")

Setting = tuple[str, str]  # of llama.cpp: one from each of those
Speeds = dict[str, float]


def active(checkpoint: Checkpoint) -> tuple[float, float]:
    """The weights that a prompt's token multiplies, and the bytes that a generated one reads."""
    config, tensors = checkpoint.config, checkpoint.tensors
    weights, size = 0.0, float((tensors.get("output.weight") or tensors["token_embd.weight"]).file_bytes)
    for name, tensor in (entry for entry in tensors.items() if entry[0].startswith("blk.")):
        used = config.top_k / config.experts if "_exps" in name else 1
        weights, size = weights + used * math.prod(tensor.shape), size + used * tensor.file_bytes
    return weights, size


def cache_bytes(checkpoint: Checkpoint, tokens: int) -> int:
    c = checkpoint.config
    seen = sum(min(tokens, c.window) if layer in c.windowed else tokens for layer in range(c.layers))
    return seen * c.kv_heads * c.cached_size * (2 if c.latent else 4)


@dataclass
class Comparison:
    shop: Workshop
    threads: int
    rounds: int
    flags: tuple[str, ...]  # numoe's

    def speed_rows(self, name: str, depths: list[int]) -> Iterator[list[str]]:
        model = self.shop.model(name)
        best = self._best_settings(model)
        for depth in depths:
            # Flash attention weighs more in a long context, so there it is tried both ways again.
            settings = {(repack, flash) for repack, _ in best for flash in FLASH} if depth else best
            # Filling that context takes llama.cpp minutes, so it gets one round.
            rounds = [self._round(model, depth, settings) for _ in range(1 if depth else self.rounds)]
            row = [name, str(depth)]
            for test in TESTS:
                ours, theirs, limit = (median(speeds[test] for speeds in turns) for turns in zip(*rounds, strict=True))
                row += [f"{ours:.1f}", f"{theirs:.1f}", f"**{ours / theirs:.2f}x**", f"{ours / limit:.0%}"]
            yield row

    def memory_row(self, name: str) -> list[str]:
        model = self.shop.model(name)
        prompt = " 1" * (MEMORY_CONTEXT // 2 - 16)  # Two tokens each, and generation fills the rest.
        run = (NUMOE, "run", "-m", model, "-t", self.threads, *self.flags, "-no-cnv", "--ignore-eos")
        peak, _ = footprint.peak_and_output(*run, "-c", MEMORY_CONTEXT, "-p", prompt)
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

    def split_row(self, name: str) -> list[str]:
        """numoe alone: two workers against one with as many threads, and the planner's estimates against both."""
        flags = ("--json", "-m", self.shop.model(name), *self.flags, "--cpu-workers")

        def turn(workers: int) -> tuple[Speeds, Speeds]:
            estimate = json.loads(output_of(NUMOE, "plan", *flags, workers, "-t", self.threads))["estimate"]
            return self._speeds((NUMOE, "bench", *flags, workers), 0, 2), estimate

        rounds, row = [(turn(1), turn(2)) for _ in range(SPLIT_ROUNDS)], [name]
        for test in TESTS:
            ratios = [two[test] / one[test] for (one, _), (two, _) in rounds]
            errors = [estimate[test] / speeds[test] - 1 for turns in rounds for speeds, estimate in turns]
            row += [f"**{median(ratios):.2f}x**", f"{min(ratios):.2f} to {max(ratios):.2f}", f"{median(errors):+.0%}"]
        return row

    def batch_row(self, name: str) -> list[str]:
        def total(*command: object) -> float:
            return float(json.loads(output_of(*command, *BATCH, "-t", self.threads, "-r", 1))["tg"])

        def peer(setting: Setting) -> float:
            return total(self.shop.peer_python, HERE / "peer.py", model, *filter(None, setting))

        model = self.shop.model(name)
        best = max(((repack, flash) for repack in REPACK for flash in FLASH), key=peer)
        turns = [(total(NUMOE, "bench", "--json", "-m", model, *self.flags), peer(best)) for _ in range(self.rounds)]
        ours, theirs = map(median, zip(*turns, strict=True))
        return [name, f"{ours:.1f}", f"{theirs:.1f}", f"**{ours / theirs:.2f}x**"]

    def _round(self, model: Path, depth: int, settings: set[Setting]) -> tuple[Speeds, Speeds, Speeds]:
        """numoe's speeds, llama.cpp's best, and those that the machine's limits allow."""
        checkpoint, limits = open_checkpoint(model), self.shop.limits(self.threads)
        weights, size = active(checkpoint)
        size += cache_bytes(checkpoint, depth + 64)  # Half way through generating.
        allowed = {"pp": limits["int8_gop_s"] * 1e9 / (2 * weights), "tg": limits["read_gb_s"] * 1e9 / size}
        ours = self._speeds((NUMOE, "bench", "--json", "-m", model, *self.flags), depth, 3)
        theirs = [self._peer(model, setting, depth) for setting in settings]
        return ours, {test: max(speeds[test] for speeds in theirs) for test in TESTS}, allowed

    def _best_settings(self, model: Path) -> set[Setting]:
        """One for each test, or the same for both."""
        trials = {(repack, flash): self._peer(model, (repack, flash), 0) for repack in REPACK for flash in FLASH}
        say(f"{model.stem}: llama.cpp gave {trials}")
        return {max(trials, key=lambda setting: trials[setting][test]) for test in TESTS}

    def _peer(self, model: Path, setting: Setting, depth: int) -> Speeds:
        return self._speeds((self.shop.peer_python, HERE / "peer.py", model, *filter(None, setting)), depth, 1)

    def _speeds(self, command: tuple[object, ...], depth: int, repetitions: int) -> Speeds:
        result = json.loads(output_of(*command, "-t", self.threads, "-d", depth, "-r", repetitions))
        return {test: result[test] for test in TESTS}


def print_table(title: str, columns: list[str], rows: Iterator[list[str]]) -> None:
    if first := next(rows, None):
        print(f"\n{title}\n")
        for line in table_lines(columns, itertools.chain([first], rows)):
            print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="*", default=MODELS, help="granite-TYPE, or qwen3-, qwen35-, gptoss- or deepseek2-LAYERS"
    )
    parser.add_argument("--depths", nargs="+", type=int, default=[0, 4096])
    parser.add_argument("--start", nargs="*", default=["qwen3-24"], help="models to time from exec to the first token")
    parser.add_argument("--split", nargs="*", default=SPLIT_MODELS, help="models to time with one worker and with two")
    parser.add_argument("--batch", nargs="*", default=BATCH_MODELS, help="models to time with 16 sequences")
    parser.add_argument(
        "--serving", nargs="*", default=["granite-Q4_0"], help="trained models, for caching, lookup and hosts"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("-t", "--threads", type=int, help="default: one for each core")
    parser.add_argument("--avx2", action="store_true", help="hold both engines to AVX2")
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build" / "bench", help="for models and the peer")
    parser.add_argument("--peer", type=Path, help="a Python that has llama-cpp-python, instead of building one")
    args = parser.parse_args()

    shop = Workshop(args.folder, "avx2" if args.avx2 else "native", args.peer)
    for name in (*args.models, *args.start, *args.split, *args.batch, *args.serving):
        shop.model(name)
    flags = ("--isa", "avx2") if args.avx2 else ()
    machine = json.loads(output_of(NUMOE, "doctor", "--json", *flags))
    comparison = Comparison(shop, args.threads or sum(node["cores"] for node in machine["nodes"]), args.rounds, flags)
    limits = shop.limits(comparison.threads)
    print(f"{machine['cpu']}, {comparison.threads} threads, {machine['isa']}. ", end="")
    print(f"Limits: {limits['read_gb_s']} GB/s of reads, {limits['int8_gop_s']} GOP/s of int8.")

    peer = ["llama.cpp", "Ratio", "Of limit"]
    rows = (row for name in args.models for row in comparison.speed_rows(name, args.depths))
    print_table("Tokens a second:", ["Model", "Context", "Prompt", *peer, "Generation", *peer], rows)
    columns = ["Model", "File", "KV cache", "Peak", "The rest"]
    print_table(f"MB of memory, with {MEMORY_CONTEXT} tokens:", columns, map(comparison.memory_row, args.models))
    columns = ["Model", "numoe", "llama.cpp", "Ratio"]
    print_table("Seconds from exec to the first token:", columns, map(comparison.start_row, args.start))
    columns = ["Model", "Prompt", "Range", "Estimate", "Generation", "Range", "Estimate"]
    print_table("Two workers against one:", columns, map(comparison.split_row, args.split))
    columns = ["Model", "numoe", "llama.cpp", "Ratio"]
    print_table("Tokens a second in all, from 16 sequences:", columns, map(comparison.batch_row, args.batch))
    for name in args.serving:
        served = ("-m", shop.model(name), "-t", comparison.threads, *flags)
        columns = ["Tokens", "First turn", "Second turn", "Ratio"]
        print_table(f"Seconds to {name}'s first token:", columns, iter([serving.second_turn_row(*served)]))
        columns = ["Task", "With lookup", "Without", "Ratio"]
        print_table(f"Tokens a second from {name}:", columns, serving.lookup_rows(2 * args.rounds + 1, *served))
        columns = ["Sequences", "Two hosts", "One host", "Ratio"]
        hosts = serving.pipeline_rows(2 * args.rounds + 1, shop.model(name))
        print_table(f"Tokens a second from {name}, with one thread a host:", columns, hosts)


if __name__ == "__main__":
    main()
