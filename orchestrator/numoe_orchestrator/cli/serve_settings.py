"""Joins the flags of `numoe serve` with the `serve` section of its deployment file. A flag wins over its key."""

from argparse import Action, ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from numoe_orchestrator.cli.flags import export_settings, parser_for
from numoe_orchestrator.cli.overrides import (
    deployment_from,
    deployment_in_file,
    read_flag,
    whole_deployment,
    with_flags,
)
from numoe_orchestrator.config import serve_keys
from numoe_orchestrator.config.deployment import Deployment, Serve, with_absolute_paths
from numoe_orchestrator.config.file_values import SIZE, as_list
from numoe_orchestrator.config.origins import read_origins

# Where a text can also come from a file, either flag replaces both keys.
_ALTERNATIVES = ("grammar", "json_schema", "chat_template")


def served_deployment(args: Namespace) -> Deployment:
    """The deployment that this returns has the flags' settings. This also puts the file's settings into `args`."""
    in_file = _keys_left_by_flags(args)
    from_flags = _declared_keys_from(args)
    parser = parser_for("serve")
    for key, action in serve_keys.ACTIONS.items():
        if action.dest in args.given:
            from_flags[key] = _value_of_flags(action, args)
        elif getattr(in_file, key) is not None:
            _set_flag(parser, action, getattr(in_file, key), args)
    export_settings(args)
    serve = with_absolute_paths(in_file.changed(**from_flags), Path())
    if args.command == "plan":  # A plan is for one model, even if the file lists several.
        return deployment_from(args).changed(serve=serve)
    return with_flags(whole_deployment(args), args).changed(serve=serve)


def _keys_left_by_flags(args: Namespace) -> Serve:
    """Returns the file's `serve` section, without the keys that a flag of another name replaces."""
    in_file = deployment_in_file(args).serve if args.file else Serve()
    for name in _ALTERNATIVES:
        if name in args.given or f"{name}_file" in args.given:
            in_file = in_file.changed(**{name: None, f"{name}_file": None})
    if args.http:
        in_file = in_file.changed(host=None, port=None)
    return in_file


def _declared_keys_from(args: Namespace) -> dict[str, Any]:
    keys = {"grpc": args.grpc, "http": args.http, "metrics": args.metrics_listen}
    keys["cache_dir"] = args.cache_dir and str(args.cache_dir)
    if args.cache_disk is not None:
        keys["cache_disk"] = read_flag("--cache-disk", SIZE.read, args.cache_disk)
    if args.cors_origin is not None:
        keys["cors_origins"] = read_flag("--cors-origin", read_origins, args.cors_origin)
    return {key: value for key, value in keys.items() if value is not None}


def _value_of_flags(action: Action, args: Namespace) -> Any:
    if serve_keys.is_switch(action):
        return getattr(args, action.dest)
    # Two flags may have one destination, and each has a key of its own.
    words = [flag.values[0] for flag in args.given[action.dest] if flag.name in action.option_strings]
    values = [serve_keys.read_word(action, word) for word in words]
    if not values:
        return None
    return values if serve_keys.is_repeatable(action) else values[-1]


def _set_flag(parser: ArgumentParser, action: Action, value: Any, args: Namespace) -> None:
    if serve_keys.is_switch(action):
        setattr(args, action.dest, value)
    else:
        parser.parse_args([f"{serve_keys.long_flag_of(action)}={word}" for word in as_list(value)], args)
