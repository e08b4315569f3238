"""numoe against natively built llama.cpp: the same file and threads, taking turns. Prints Markdown."""

import argparse
import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import footprint, serving, whole_steps
from benchmarks.artifacts import DEFAULT_FOLDER, HERE, Artifacts
from benchmarks.commands import NUMOE_SCRIPT, output_of, print_progress
from benchmarks.report import print_table
from numoe.graph.costs import costs_of
from numoe.graph.rows import FLOAT_BYTES
from numoe.models.model import LanguageModel
from numoe.models.reading import open_model
from numoe.partition import whole_graph
from numoe_orchestrator.planner.profiled_model import ProfiledModel

MODELS = ["granite-Q4_0", "granite-Q4_K_M", "granite-Q8_0", "qwen3-8", "qwen35-8", "gptoss-4", "deepseek2-6"]
MODELS += ["gemma4-6", "qwen35dense-4", "qwen4-4", "minimax-2", "nemotron-13", "deepseek4-3"]
SPLIT_MODELS = ["granite-Q4_K_M", "qwen3-8", "qwen3-8-Q4_K_M"]
SPLIT_ROUNDS = 5
BATCH_MODELS = ["granite-Q4_0", "qwen3-8"]
BATCH_FLAGS = ("--parallel", "16", "-p", "0", "-n", "64")
TESTS = ("pp", "tg")  # Both engines default to 512 prompt tokens, and 128 generated tokens.
MEMORY_CONTEXT = 4096

REPACK_FLAGS = ("", "--no-repack")
FLASH_FLAGS = ("", "--no-flash")

PeerSetting = tuple[str, str]  # One of REPACK_FLAGS, and one of FLASH_FLAGS.
Speeds = dict[str, float]  # Tokens a second, for each of TESTS.

PEER_SETTINGS = list(itertools.product(REPACK_FLAGS, FLASH_FLAGS))


class _Round(NamedTuple):
    ours: Speeds
    theirs: Speeds  # The best among llama.cpp's settings.
    limit: Speeds  # What the machine's limits allow.


def active_weights_and_bytes(model: LanguageModel) -> tuple[float, float]:
    """Returns how many weights a prompt's token is multiplied by, and how many bytes a generated token reads."""
    tensors = model.checkpoint.tensors
    top_k = max(ProfiledModel(model).stage_work(layer).top_k for layer in range(model.layers))
    output_layer = tensors.get("output.weight") or tensors["token_embd.weight"]
    weights = 0.0
    size = float(output_layer.file_bytes)
    for name, tensor in tensors.items():
        if name.startswith("blk.") and "tid2eid" not in name:
            fraction = top_k / model.experts if "_exps" in name else 1
            weights += fraction * math.prod(tensor.shape)
            size += fraction * tensor.file_bytes
    return weights, size


def cache_bytes(model: LanguageModel, tokens: int) -> int:
    """Returns how much of the caches a token reads, in a context of this many tokens."""
    costs = costs_of(whole_graph(model, range(model.layers)), model.checkpoint.tensors)
    halves = 0
    for cache in costs.kv_caches:
        halves += min(tokens, cache.most_seen or tokens) * cache.kv_heads * (cache.key_size + cache.value_size)
    for reading in costs.entry_readings:
        halves += min(tokens // reading.entries.ratio, reading.most_seen or tokens) * reading.entries.size
    return 2 * halves + FLOAT_BYTES * costs.state_floats


@dataclass
class Comparison:
    """Each public method measures a model, and returns a table's cells."""

    artifacts: Artifacts
    threads: int
    rounds: int
    numoe_flags: tuple[str, ...]

    def speed_rows(self, names: list[str], depths: list[int]) -> Iterator[list[str]]:
        for name in names:
            model = self.artifacts.model(name)
            best = self._best_peer_settings(model)
            for depth in depths:
                yield [name, str(depth), *self._speed_cells(model, depth, best)]

    def memory_row(self, name: str) -> list[str]:
        model = self.artifacts.model(name)
        prompt = " 1" * (MEMORY_CONTEXT // 2 - 16)  # Each is two tokens, and generation fills the rest of the context.
        command = (*self._numoe_run(model), "--ignore-eos", "-c", MEMORY_CONTEXT, "-p", prompt)
        peak, _ = footprint.peak_and_output(*command)
        file = model.stat().st_size
        cache = cache_bytes(open_model(model), MEMORY_CONTEXT)
        return [name, *(f"{size / 1e6:.0f}" for size in (file, cache, peak, peak - file - cache))]

    def start_row(self, name: str) -> list[str]:
        model = self.artifacts.model(name)

        def seconds(*command: object) -> float:
            footprint.warm_up_for(model)
            return footprint.seconds_to_first_output(*command)

        ours = []
        theirs = []
        for _ in range(self.rounds):
            ours.append(seconds(*self._numoe_run(model), "-p", "Hello", "-n", 1))
            theirs.append(seconds(*self._peer(model), "-t", self.threads, "--first-token"))
        return [name, f"{median(ours):.1f}", f"{median(theirs):.1f}", f"**{median(ours) / median(theirs):.2f}**"]

    def split_row(self, name: str) -> list[str]:
        """Sets two numoe workers against one that has as many threads, and the planner's estimates against both."""
        model = self.artifacts.model(name)
        ratios: dict[str, list[float]] = {test: [] for test in TESTS}
        errors: dict[str, list[float]] = {test: [] for test in TESTS}
        for _ in range(SPLIT_ROUNDS):
            one, estimate_for_one = self._speeds_and_estimate(model, workers=1)
            two, estimate_for_two = self._speeds_and_estimate(model, workers=2)
            for test in TESTS:
                ratios[test].append(two[test] / one[test])
                errors[test].append(estimate_for_one[test] / one[test] - 1)
                errors[test].append(estimate_for_two[test] / two[test] - 1)
        row = [name]
        for test in TESTS:
            row.append(f"**{median(ratios[test]):.2f}x**")
            row.append(f"{min(ratios[test]):.2f} to {max(ratios[test]):.2f}")
            row.append(f"{median(errors[test]):+.0%}")
        return row

    def batch_row(self, name: str) -> list[str]:
        model = self.artifacts.model(name)

        def total_speed(command: tuple[object, ...]) -> float:
            return float(json.loads(output_of(*command, *BATCH_FLAGS, "-t", self.threads, "-r", 1))["tg"])

        best = max(PEER_SETTINGS, key=lambda setting: total_speed(self._peer(model, setting)))
        ours = []
        theirs = []
        for _ in range(self.rounds):
            ours.append(total_speed(self._numoe_bench(model)))
            theirs.append(total_speed(self._peer(model, best)))
        return [name, f"{median(ours):.1f}", f"{median(theirs):.1f}", f"**{median(ours) / median(theirs):.2f}x**"]

    def _speed_cells(self, model: Path, depth: int, best: set[PeerSetting]) -> list[str]:
        if depth == 0:
            rounds = [self._round(model, depth, best) for _ in range(self.rounds)]
        else:
            # Flash attention weighs more in a long context, so there it is tried both ways again.
            # Filling that context takes llama.cpp minutes, so it gets only one round.
            best_repack_flags = {repack for repack, _ in best}
            rounds = [self._round(model, depth, set(itertools.product(best_repack_flags, FLASH_FLAGS)))]
        cells = []
        for test in TESTS:
            ours = median(result.ours[test] for result in rounds)
            theirs = median(result.theirs[test] for result in rounds)
            limit = median(result.limit[test] for result in rounds)
            cells += [f"{ours:.1f}", f"{theirs:.1f}", f"**{ours / theirs:.2f}x**", f"{ours / limit:.0%}"]
        return cells

    def _round(self, model: Path, depth: int, settings: set[PeerSetting]) -> _Round:
        opened = open_model(model)
        limits = self.artifacts.limits(self.threads)
        weights, size = active_weights_and_bytes(opened)
        size += cache_bytes(opened, depth + 64)  # This is the context half way through generating.
        limit = {"pp": limits["int8_gop_s"] * 1e9 / (2 * weights), "tg": limits["read_gb_s"] * 1e9 / size}
        ours = self._speeds(self._numoe_bench(model), depth, repetitions=3)
        trials = [self._speeds(self._peer(model, setting), depth, repetitions=1) for setting in settings]
        theirs = {test: max(speeds[test] for speeds in trials) for test in TESTS}
        return _Round(ours, theirs, limit)

    def _best_peer_settings(self, model: Path) -> set[PeerSetting]:
        """Returns llama.cpp's best setting for each test. The two may be the same."""
        trials = {}
        for setting in PEER_SETTINGS:
            try:
                trials[setting] = self._speeds(self._peer(model, setting), 0, repetitions=1)
            except SystemExit:  # With AMX, it aborts on DeepSeek's shape unless repacking is off.
                print_progress(f"{model.stem}: llama.cpp failed with {setting}")
        if not trials:
            raise SystemExit(f"llama.cpp cannot run {model} with any setting.")
        print_progress(f"{model.stem}: llama.cpp gave {trials}")
        return {max(trials, key=lambda setting: trials[setting][test]) for test in TESTS}

    def _speeds_and_estimate(self, model: Path, workers: int) -> tuple[Speeds, Speeds]:
        flags = ("--json", "-m", model, *self.numoe_flags, "--cpu-workers", workers)
        plan = json.loads(output_of(NUMOE_SCRIPT, "plan", *flags, "-t", self.threads))
        return self._speeds((NUMOE_SCRIPT, "bench", *flags), 0, repetitions=2), plan["estimate"]

    def _speeds(self, command: tuple[object, ...], depth: int, repetitions: int) -> Speeds:
        result = json.loads(output_of(*command, "-t", self.threads, "-d", depth, "-r", repetitions))
        return {test: result[test] for test in TESTS}

    def _numoe_run(self, model: Path) -> tuple[object, ...]:
        return (NUMOE_SCRIPT, "run", "-m", model, "-t", self.threads, *self.numoe_flags, "-no-cnv")

    def _numoe_bench(self, model: Path) -> tuple[object, ...]:
        return (NUMOE_SCRIPT, "bench", "--json", "-m", model, *self.numoe_flags)

    def _peer(self, model: Path, setting: PeerSetting = ("", "")) -> tuple[object, ...]:
        flags = [flag for flag in setting if flag]
        return (self.artifacts.peer_python, HERE / "peer.py", model, *flags)


def _print_comparisons(comparison: Comparison, args: argparse.Namespace) -> None:
    against_peer = ["llama.cpp", "Ratio", "Of limit"]
    print_table(
        "Tokens a second:",
        ["Model", "Context", "Prompt", *against_peer, "Generation", *against_peer],
        comparison.speed_rows(args.models, args.depths),
    )
    print_table(
        f"MB of memory, with {MEMORY_CONTEXT} tokens:",
        ["Model", "File", "KV cache", "Peak", "The rest"],
        map(comparison.memory_row, args.models),
    )
    print_table(
        "Seconds from exec to the first token:",
        ["Model", "numoe", "llama.cpp", "Ratio"],
        map(comparison.start_row, args.start),
    )
    print_table(
        "Two workers against one:",
        ["Model", "Prompt", "Range", "Estimate", "Generation", "Range", "Estimate"],
        map(comparison.split_row, args.split),
    )
    print_table(
        "Tokens a second in all, from 16 sequences:",
        ["Model", "numoe", "llama.cpp", "Ratio"],
        map(comparison.batch_row, args.batch),
    )


def _print_whole_steps(comparison: Comparison, args: argparse.Namespace) -> None:
    artifacts = comparison.artifacts
    settings = (comparison.rounds, comparison.threads, comparison.numoe_flags)
    columns = ["Model", "numoe", "llama.cpp", "Share of its time"]
    images = (whole_steps.image_row(artifacts, name, *settings) for name in args.images)
    print_table("Seconds to encode an image:", columns, images)
    steps = (row for name in args.diffusion for row in whole_steps.diffusion_rows(artifacts, name, *settings))
    print_table("Seconds for a step of diffusion:", columns, steps)


def _print_serving(comparison: Comparison, name: str) -> None:
    model = comparison.artifacts.model(name)
    flags = ("-m", model, "-t", comparison.threads, *comparison.numoe_flags)
    rounds = 2 * comparison.rounds + 1
    print_table(
        f"Seconds to {name}'s first token:",
        ["Tokens", "First turn", "Second turn", "Ratio"],
        [serving.second_turn_row(*flags)],
    )
    print_table(
        f"Tokens a second from {name}:",
        ["Task", "With lookup", "Without", "Ratio"],
        serving.lookup_rows(rounds, *flags),
    )
    print_table(
        f"Tokens a second from {name}, with one thread a host:",
        ["Sequences", "Two hosts", "One host", "Ratio"],
        serving.pipeline_rows(rounds, model),
    )


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="*", default=MODELS, help="granite-TYPE, or NAME-LAYERS with a name from shapes.py"
    )
    parser.add_argument("--depths", nargs="+", type=int, default=[0, 4096])
    parser.add_argument("--start", nargs="*", default=["qwen3-24"], help="models to time from exec to the first token")
    parser.add_argument("--split", nargs="*", default=SPLIT_MODELS, help="models to time with one worker and with two")
    parser.add_argument("--batch", nargs="*", default=BATCH_MODELS, help="models to time with 16 sequences")
    parser.add_argument(
        "--serving", nargs="*", default=["granite-Q4_0"], help="trained models, for caching, lookup and hosts"
    )
    parser.add_argument("--images", nargs="*", default=["smolvlm-F16", "smolvlm-Q8_0"], help="image encoders")
    parser.add_argument("--diffusion", nargs="*", default=["llada-4"], help="diffusion models")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("-t", "--threads", type=int, help="default: one for each core")
    parser.add_argument("--avx2", action="store_true", help="hold both engines to AVX2")
    parser.add_argument("--folder", type=Path, default=DEFAULT_FOLDER, help="for models and the peer")
    parser.add_argument("--peer", type=Path, help="a Python that has llama-cpp-python, instead of building one")
    return parser.parse_args()


def main() -> None:
    args = _parse_arguments()
    artifacts = Artifacts(args.folder, "avx2" if args.avx2 else "native", args.peer)
    for name in (*args.models, *args.start, *args.split, *args.batch, *args.serving, *args.images, *args.diffusion):
        artifacts.model(name)  # Every model is written before anything is timed.
    flags = ("--isa", "avx2") if args.avx2 else ()
    machine = json.loads(output_of(NUMOE_SCRIPT, "doctor", "--json", *flags))
    threads = args.threads or sum(node["cores"] for node in machine["nodes"])
    limits = artifacts.limits(threads)
    print(f"{machine['cpu']}, {threads} threads, {machine['isa']}. ", end="")
    print(f"Limits: {limits['read_gb_s']} GB/s of reads, {limits['int8_gop_s']} GOP/s of int8.")

    comparison = Comparison(artifacts, threads, args.rounds, flags)
    _print_comparisons(comparison, args)
    _print_whole_steps(comparison, args)
    for name in args.serving:
        _print_serving(comparison, name)


if __name__ == "__main__":
    main()
