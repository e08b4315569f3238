"""The rate of each weight type's products by rows, beside the limits. With AMX it times tiles and vectors in turn."""

import argparse
from collections.abc import Iterator

import numoe_native
from benchmarks.report import table_lines
from numoe.checkpoint.weight_types import NATIVE, WeightType
from numoe.plan import WorkerPlan
from numoe_native import ffi, lib
from numoe_orchestrator.hardware.this_machine import read_hardware
from numoe_worker.backends.cpu.timing import ProductTimer, made_up_matrices
from numoe_worker.backends.cpu.tuning import NEVER, has_choice_of_unit
from numoe_worker.backends.host.memory import Arena
from numoe_worker.backends.host.runtime import Runtime, check

_TYPES = {kind.name: kind for kind in NATIVE.values()}
_DEPTH = 2048
_GIGA = 1e9


def _rate_rows(runtime: Runtime, args: argparse.Namespace) -> Iterator[list[str]]:
    for name in args.types:
        yield from _rows_of_type(runtime, _TYPES[name], args)


def _rows_of_type(runtime: Runtime, kind: WeightType, args: argparse.Namespace) -> Iterator[list[str]]:
    """Yields a row of the table for each unit that can multiply this type."""
    arena = Arena()
    columns = args.columns * runtime.threads
    matrix_count = max(1, (args.megabytes << 20) // kind.bytes_for(columns * _DEPTH))
    matrices = made_up_matrices(arena, kind, matrix_count, columns, _DEPTH)
    timer = ProductTimer(runtime, matrices, columns, max(args.rows))
    can_use_tiles = runtime.isa == "amx" and has_choice_of_unit(kind)
    tile_rows_by_unit = {" on tiles": 1, " on vectors": NEVER} if can_use_tiles else {"": NEVER}

    best_rates = {unit: dict.fromkeys(args.rows, 0.0) for unit in tile_rows_by_unit}  # In multiply-adds a second.
    for _ in range(args.rounds):
        for rows in args.rows:
            for unit, tile_rows in tile_rows_by_unit.items():
                lib.nm_set_tile_rows(runtime.handle, kind.number, tile_rows)
                rate = timer.rate(rows, min(matrix_count, lib.NM_MAX_PROJECTIONS))
                best_rates[unit][rows] = max(best_rates[unit][rows], rate)
    for unit, rates in best_rates.items():
        yield [kind.name + unit, *(f"{2 * rates[rows] / _GIGA:.1f}" for rows in args.rows)]


def _limits_line(runtime: Runtime) -> str:
    limits = ffi.new("NmPeakRates *")
    check(lib.nm_measure_peak_rates(runtime.handle, limits))
    line = (
        f"{runtime.isa} on {runtime.threads} threads. Limits: {limits.bytes_per_second / _GIGA:.1f} GB/s of reads, "
        f"{limits.int8_ops_per_second / _GIGA:.1f} GOP/s of int8 on vectors"
    )
    if runtime.isa == "amx":
        line += f", {lib.nm_measure_tile_limit(runtime.handle) / _GIGA:.1f} GOP/s of int8 on tiles"
    return f"{line}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isa", choices=numoe_native.usable_isas())
    parser.add_argument("--types", nargs="+", choices=_TYPES, default=_TYPES)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 4, 8, 16, 32, 64, 128, 256])
    parser.add_argument("--columns", type=int, default=384, help="of a matrix, for each thread")
    parser.add_argument("--megabytes", type=int, default=512, help="of each type's weights; more than the caches")
    parser.add_argument("--rounds", type=int, default=10, help="each figure is the best of so many")
    args = parser.parse_args()

    cpus = tuple(core[0] for core in read_hardware().nodes[0].cores)
    runtime = Runtime(WorkerPlan("cpu0", cpus, len(cpus), exclusive=True, isa=args.isa))
    print(_limits_line(runtime), end="\n\n")
    for line in table_lines(["GOP/s, by rows", *map(str, args.rows)], _rate_rows(runtime, args)):
        print(line, flush=True)


if __name__ == "__main__":
    main()
