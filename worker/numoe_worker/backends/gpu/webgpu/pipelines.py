"""Puts shaders together from their files and constants, and compiles each of them once."""

import re
from functools import cache
from importlib.resources import files
from typing import Any

from numoe_worker.backends.gpu.ops import Constants
from numoe_worker.backends.gpu.webgpu.launches import Launch

_BINDING = re.compile(r"@binding\((\d+)\) var<storage(, read_write)?>")


class Pipelines:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._compiled: dict[str, tuple[Any, Any]] = {}  # A pipeline and its bind group's layout, by source.

    def bind(self, launch: Launch) -> tuple[Any, Any]:
        """Returns the launch's pipeline and bind group."""
        source = _source(launch.files, launch.constants)
        if source not in self._compiled:
            self._compiled[source] = self._compile(source)
        pipeline, layout = self._compiled[source]
        entries = [{"binding": index, "resource": memory} for index, memory in enumerate(launch.bindings)]
        return pipeline, self._device.create_bind_group(layout=layout, entries=entries)

    def _compile(self, source: str) -> tuple[Any, Any]:
        # The layout is spelled out, because an automatic one leaves out the bindings that a constant has made unused.
        entries = []
        for index, is_written in _BINDING.findall(source):
            access = "storage" if is_written else "read-only-storage"
            entries.append({"binding": int(index), "visibility": "COMPUTE", "buffer": {"type": access}})
        layout = self._device.create_bind_group_layout(entries=entries)
        stage = {"module": self._device.create_shader_module(code=source), "entry_point": "main"}
        pipeline_layout = self._device.create_pipeline_layout(bind_group_layouts=[layout])
        return self._device.create_compute_pipeline(layout=pipeline_layout, compute=stage), layout


def _source(names: tuple[str, ...], constants: Constants) -> str:
    """Declares only the constants that the code uses, so that launches which differ in others share a pipeline."""
    code, identifiers = _read_shaders(names)
    declarations = [f"const {name} = {_literal(value)};\n" for name, value in constants.items() if name in identifiers]
    return "".join(declarations) + code


@cache
def _read_shaders(names: tuple[str, ...]) -> tuple[str, frozenset[str]]:
    """Returns the files' code without comments, and the identifiers in it."""
    folder = files(__package__) / "shaders"
    text = "".join((folder / f"{name}.wgsl").read_text("utf-8") for name in names)
    code = re.sub(r"//.*", "", text)
    return code, frozenset(re.findall(r"\w+", code))


def _literal(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return f"{value!r}f"
    return f"{value!r}u"
