"""Writes a deployment file, and the JSON Schema of such files."""

import json
from pathlib import Path
from typing import Any

import yaml
from pydantic.json_schema import GenerateJsonSchema

from numoe.errors import InputError
from numoe_orchestrator.config.deployment import Deployment


def deployment_text(deployment: Deployment, keeps_stated: bool = False) -> str:
    """Leaves out the keys that have their defaults. With `keeps_stated`, it keeps those that the deployment states."""
    if keeps_stated:
        keys = deployment.model_dump(mode="json", exclude_unset=True)
    else:
        keys = deployment.model_dump(mode="json", exclude_defaults=True)
    document = {"version": deployment.version, **keys}
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=120)


def write_deployment(deployment: Deployment, path: Path) -> None:
    text = deployment_text(deployment)
    try:
        path.touch(exist_ok=False)
        try:
            path.write_text(text, encoding="utf-8")
        except OSError:
            path.unlink()  # What is left would be taken for a deployment, and would block another try.
            raise
    except FileExistsError:
        raise InputError(f"{path} exists already. Remove it, or give another name.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


class _SchemaGenerator(GenerateJsonSchema):
    """Leaves out the fields' defaults and titles."""

    def default_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_text() -> str:
    schema = Deployment.model_json_schema(schema_generator=_SchemaGenerator)
    # A file may spell a key with hyphens, as the flags do.
    for section in (schema, *schema["$defs"].values()):
        properties = section["properties"]
        for key in list(properties):
            properties[key.replace("_", "-")] = properties[key]
    document = {"$schema": _SchemaGenerator.schema_dialect, **schema}
    return json.dumps(document, indent=1) + "\n"
