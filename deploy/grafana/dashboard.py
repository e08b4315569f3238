"""Prints dashboard.json. `make dashboard` runs this.

Every query keeps the instances apart, and every panel has one unit.
"""

from typing import Any, TypeVar

from grafana_foundation_sdk.builders import common as common_builders
from grafana_foundation_sdk.builders import dashboard, heatmap, prometheus, stat, statetimeline, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common
from grafana_foundation_sdk.models import dashboard as models

_SOURCE = common.DataSourceRef(type_val="prometheus", uid="${source}")
_INSTANCE = "{{instance}}"
_WORKER = "{{instance}} {{worker}}"

_Panel = TypeVar("_Panel", stat.Panel, timeseries.Panel, statetimeline.Panel, heatmap.Panel)


def _series(name: str, labels: str = "") -> str:
    return f'numoe_{name}{{instance=~"$instance"{labels and ", " + labels}}}'


def _sum(name: str, *by: str, labels: str = "") -> str:
    return f"sum by ({', '.join(('instance', *by))}) ({_series(name, labels)})"


def _rate(name: str, *by: str, labels: str = "") -> str:
    return f"sum by ({', '.join(('instance', *by))}) (rate({_series(name, labels)}[$__rate_interval]))"


def _quantile(fraction: float, name: str) -> str:
    return f"histogram_quantile({fraction}, {_rate(f'{name}_seconds_bucket', 'le')})"


def _filled(panel: _Panel, title: str, description: str, queries: dict[str, str]) -> _Panel:
    """The keys of `queries` are their legends."""
    for index, (legend, expression) in enumerate(queries.items()):
        panel.with_target(prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(chr(ord("A") + index)))
    return panel.title(title).description(description).datasource(_SOURCE)


def _stat(title: str, description: str, unit: str, query: str) -> stat.Panel:
    latest = common_builders.ReduceDataOptions().calcs(["last"])
    panel = stat.Panel().unit(unit).reduce_options(latest).thresholds(_colours("text")).no_value("idle")
    return _filled(panel.span(3).height(4), title, description, {_INSTANCE: query})


def _graph(title: str, description: str, unit: str, queries: dict[str, str]) -> timeseries.Panel:
    legend = common_builders.VizLegendOptions().show_legend(True)
    return _filled(timeseries.Panel().unit(unit).min(0).legend(legend).span(8).height(7), title, description, queries)


def _latency(title: str, description: str, name: str) -> timeseries.Panel:
    queries = {f"{_INSTANCE} median": _quantile(0.5, name), f"{_INSTANCE} p99": _quantile(0.99, name)}
    return _graph(title, description, "s", queries)


def _colours(base: str, above_zero: str | None = None) -> dashboard.ThresholdsConfig:
    steps = [models.Threshold(None, base)]
    if above_zero:
        steps.append(models.Threshold(1e-9, above_zero))
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)


def _words(for_zero: str, for_one: str, zero_colour: str = "red") -> list[Any]:
    results = {"0": models.ValueMappingResult(for_zero, zero_colour), "1": models.ValueMappingResult(for_one, "green")}
    return [models.ValueMap(results)]


def _glance() -> list[stat.Panel]:
    is_serving = _sum("state", labels='state=~"serving|reloading"')
    is_scraped = 'max by (instance) (up{job="numoe", instance=~"$instance"})'
    failed = _rate("requests_total", labels='outcome="error"')
    turned_away = _rate("requests_rejected_total", labels='reason=~"queue_full|unavailable"')
    cpu_workers = _sum("worker_info", labels='kind="cpu"')
    amx_workers = _sum("worker_info", labels='isa="amx"')
    return [
        _stat("Serving", "Whether it takes requests.", "none", f"{is_serving} or 0 * {is_scraped}").mappings(
            _words("No", "Yes")
        ),
        _stat(
            "Prompt speed",
            "Prompt tokens computed a second. Cached tokens do not count.",
            "suffix: tok/s",
            _rate("prompt_tokens_computed_total"),
        ),
        _stat("Generation speed", "Tokens generated a second.", "suffix: tok/s", _rate("generation_tokens_total")),
        _stat("First token", "The median wait for it, with the queue.", "s", _quantile(0.5, "time_to_first_token")),
        _stat(
            "Errors",
            "Requests a second that failed, or that the service could not take. Bad requests do not count.",
            "reqps",
            f"{failed} + {turned_away}",
        ).thresholds(_colours("green", "red")),
        _stat(
            "AMX",
            "On if every CPU worker has AMX. If it is off, numoe doctor says why.",
            "none",
            f"({amx_workers} == bool {cpu_workers}) or 0 * {cpu_workers}",
        ).mappings(_words("Off", "On", zero_colour="orange")),
        _stat(
            "Memory bandwidth in use (estimate)",
            "The weights that are read, against the bandwidth that the planner assumes. Generation is bound by this.",
            "percentunit",
            f"{_rate('worker_weight_bytes_read_total')} / {_sum('worker_assumed_bandwidth_bytes')}",
        ).span(6),
    ]


def _requests() -> list[timeseries.Panel]:
    hits = f"{_rate('prefix_cache_hits_total')} / {_rate('prefix_cache_queries_total')}"
    by_key = _rate("key_tokens_total", "key", labels='kind="generated"')
    return [
        _graph(
            "Prompt tokens",
            "Those that went through the model, and those that the prefix cache had.",
            "suffix: tok/s",
            {
                f"{_INSTANCE} computed": _rate("prompt_tokens_computed_total"),
                f"{_INSTANCE} cached": _rate("prefix_cache_hits_total"),
            },
        ),
        _graph(
            "Generated tokens", "Over all requests.", "suffix: tok/s", {_INSTANCE: _rate("generation_tokens_total")}
        ),
        _graph(
            "Requests now",
            "A queue that grows means that requests come faster than they are answered.",
            "short",
            {
                f"{_INSTANCE} running": _sum("num_requests_running"),
                f"{_INSTANCE} waiting": _sum("num_requests_waiting"),
            },
        ),
        _latency("Time in the queue", "From a request's arrival to its first step.", "request_queue_time"),
        _latency("Time to the first token", "From a request's arrival, with the queue.", "time_to_first_token"),
        _latency("Time between tokens", "Other requests' prompts make this longer.", "inter_token_latency"),
        _graph(
            "Outcomes",
            "How requests ended, and why others were refused.",
            "reqps",
            {
                _INSTANCE + " {{outcome}}": _rate("requests_total", "outcome") + " > 0",
                _INSTANCE + " refused: {{reason}}": _rate("requests_rejected_total", "reason") + " > 0",
            },
        ),
        _graph(
            "Caches",
            "The part of the KV cache that requests hold, and the part of the prompts that was found there.",
            "percentunit",
            {f"{_INSTANCE} in use": _sum("kv_cache_usage_perc"), f"{_INSTANCE} hits": hits},
        ),
        _graph(
            "Preemptions",
            "Requests that lost their pages, and were computed again. Raise -c if there are many.",
            "reqps",
            {_INSTANCE: _rate("num_preemptions_total")},
        ),
        _graph(
            "Generated tokens by key",
            "By the names in the file of API keys. A request counts when it ends.",
            "suffix: tok/s",
            {_INSTANCE + " {{key}}": by_key},
        ).span(24),
    ]


def _workers() -> list[statetimeline.Panel | timeseries.Panel]:
    was_not_lost = f"({_rate('worker_restarts_total', 'worker')} == bool 0)"
    cache_queries = _rate("expert_cache_queries_total", "worker")
    timeline = statetimeline.Panel().mappings(_words("Lost", "Up")).unit("none").span(24).height(5)
    return [
        _filled(
            timeline,
            "Workers",
            "A worker that was lost shows so even if it was back before the next scrape.",
            {_WORKER: f"{_sum('worker_up', 'worker')} * {was_not_lost}"},
        ),
        _graph(
            "Busy",
            "The part of its time that each worker computes, without waiting for others.",
            "percentunit",
            {_WORKER: _rate("worker_busy_seconds_total", "worker")},
        ),
        _graph(
            "Weights read",
            "Each matrix counts once a step.",
            "Bps",
            {_WORKER: _rate("worker_weight_bytes_read_total", "worker")},
        ),
        _graph(
            "Resident memory",
            "What each worker holds. The KV cache counts once it has been used.",
            "bytes",
            {_WORKER: _sum("worker_resident_bytes", "worker")},
        ),
        _graph(
            "Expert cache hits",
            "How often a GPU has an expert in its cache, or a CPU worker need not read one from the disk.",
            "percentunit",
            {_WORKER: f"{_rate('expert_cache_hits_total', 'worker')} / {cache_queries}"},
        ),
        _graph("Expert cache queries", "Experts looked for in a cache.", "ops", {_WORKER: cache_queries}),
        _graph(
            "Expert cache traffic",
            "Experts on their way to a GPU, or from the disk.",
            "Bps",
            {_WORKER: _rate("expert_cache_read_bytes_total", "worker")},
        ),
    ]


def _experts() -> heatmap.Panel:
    """Each block is a copy of this panel, since a heat map in Grafana has time on one of its axes."""
    block = 'layer="$layer"'
    shares = f"{_rate('expert_tokens_total', 'expert', labels=block)} / on (instance) group_left "
    shares += _rate("expert_tokens_total", labels=block)
    panel = heatmap.Panel().unit("percentunit").cell_values(heatmap.CellValues().unit("percentunit")).calculate(False)
    return _filled(
        panel.repeat("layer").max_per_row(4).span(6).height(7),
        "Block $layer",
        "Each expert's share of the rows. If a few take most, try numoe apply --rebalance.",
        {"{{expert}}": shares},
    )


def _variable(name: str, series: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).datasource(_SOURCE).query(f"label_values({series}, {name})")
    variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED).sort(models.VariableSort.NUMERICAL_ASC)
    return variable.multi(True).include_all(True)


def dashboard_json() -> str:
    board = dashboard.Dashboard("numoe").uid("numoe").refresh("10s").time("now-1h", "now")
    board.tooltip(models.DashboardCursorSync.CROSSHAIR)
    board.with_variable(dashboard.DatasourceVariable("source").type("prometheus"))
    board.with_variable(_variable("instance", "numoe_state"))
    board.with_variable(_variable("layer", "numoe_expert_tokens_total"))
    rows: dict[str, list[Any]] = {"At a glance": _glance(), "Requests": _requests(), "Workers": _workers()}
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    board.with_row(dashboard.Row("Experts").collapsed(True).with_panel(_experts()))
    return str(JSONEncoder(sort_keys=True, indent=1).encode(board.build()))


if __name__ == "__main__":
    print(dashboard_json())
