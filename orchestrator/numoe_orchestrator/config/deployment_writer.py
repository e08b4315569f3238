"""Writes a deployment file, and the JSON Schema of such files."""

import ast
import inspect
import itertools
import json
import os
from pathlib import Path
from typing import Any

import yaml
from pydantic.json_schema import GenerateJsonSchema

from numoe.errors import InputError
from numoe_orchestrator.config import deployment as deployment_file
from numoe_orchestrator.config.deployment import Deployment
from numoe_orchestrator.config.file_values import Section
from numoe_orchestrator.hardware.number_lists import format_list


def deployment_text(deployment: Deployment, keeps_stated: bool = False) -> str:
    """Defaults are left out, except with `keeps_stated` those that the deployment states."""
    keys = {"version": 1} | _keys(deployment, keeps_stated)
    return yaml.safe_dump(keys, sort_keys=False, default_flow_style=None, width=120)


def write_deployment(deployment: Deployment, path: Path) -> None:
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(deployment_text(deployment))
    except FileExistsError:
        raise InputError(f"{path} exists already. Remove it, or give another name.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _keys(section: Section, keeps_stated: bool) -> dict[str, Any]:
    defaults = {key: field.default for key, field in type(section).model_fields.items()}
    stated = section.model_fields_set if keeps_stated else set()
    return {key: _value(key, value, keeps_stated) for key, value in section if value != defaults[key] or key in stated}


def _value(key: str, value: Any, keeps_stated: bool) -> Any:
    if value is None:
        return None
    if isinstance(value, Section):
        return _keys(value, keeps_stated)
    if key in ("source", "profile") and os.path.exists(value):
        return os.path.abspath(value)
    if key == "memory" and not value % (1 << 20):
        return f"{value >> 20}MiB"
    if key in ("grpc", "http", "metrics", "address"):
        return str(value)
    if key in ("cpus", "layers", "experts") and isinstance(value, tuple):
        return format_list(value)
    if key == "override_tensor":
        return ["=".join(entry) for entry in value]
    return [_value("", item, keeps_stated) for item in value] if isinstance(value, tuple) else value


class _Generator(GenerateJsonSchema):
    def default_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _descriptions(section: type[Section]) -> dict[str, str]:
    """The string under each key. pydantic could read them too, but would do so at every start."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    return {
        ast.unparse(key.target): ast.literal_eval(text.value)
        for key, text in itertools.pairwise(ast.iter_child_nodes(definition))
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def schema_text() -> str:
    schema = Deployment.model_json_schema(schema_generator=_Generator)
    for section in (schema, *schema["$defs"].values()):
        for key, description in _descriptions(getattr(deployment_file, section["title"])).items():
            section["properties"][key]["description"] = description
        section["properties"] |= {key.replace("_", "-"): value for key, value in section["properties"].items()}
    return json.dumps({"$schema": _Generator.schema_dialect} | schema, indent=1) + "\n"
