"""Writes the dashboard, and the alerts as the Prometheus Operator takes them: `make dashboard`."""

import re
import textwrap
from itertools import count
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import DataSourceRef, TooltipDisplayMode
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, VariableRefresh

HERE = Path(__file__).parent
SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")


def series(name: str, labels: str = "") -> str:
    matchers = ", ".join(filter(None, ['namespace=~"$namespace"', labels]))
    return f"longstride_{name}{{{matchers}}}"


def summed(expression: str, by: str) -> str:
    return f"sum by ({by}) ({expression})" if by else f"sum({expression})"


def total(name: str, by: str = "") -> str:
    return summed(series(name), by)


def rate(name: str, by: str = "", labels: str = "") -> str:
    return summed(f"rate({series(name, labels)}[$__rate_interval])", by)


def events(name: str, by: str = "") -> str:
    return summed(f"increase({series(name)}[$__rate_interval])", by)


def percentiles(name: str) -> dict[str, str]:
    buckets = rate(f"{name}_seconds_bucket", "le")
    return {f"p{n}": f"histogram_quantile({n / 100}, {buckets})" for n in (50, 95, 99)}


def mean(name: str, by: str = "") -> str:
    return f"{rate(f'{name}_seconds_sum', by)} / {rate(f'{name}_seconds_count', by)}"


def panel(title: str, unit: str, description: str, queries: dict[str, str]) -> timeseries.Panel:
    """`queries` maps each legend to its PromQL."""
    targets = [
        prometheus.Dataquery().ref_id(chr(letter)).legend_format(legend).expr(query).range()
        for letter, (legend, query) in enumerate(queries.items(), ord("A"))
    ]
    return (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .targets([*targets])
        .unit(unit)
        .min(0)
        .span(6)
        .height(8)
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
    )


def model() -> list[timeseries.Panel]:
    info, weighed = series("info"), series("info", 'service="target-worker"')
    return [
        panel(
            "Model and version",
            "short",
            "Services, by the model's name and Longstride's version.",
            {"{{model}} {{version}}": f"count by (model, version) ({info})"},
        ).span(12),
        panel(
            "Weights",
            "short",
            "Replicas, by fingerprint. A request fails over only between equal ones.",
            {"{{weights}}": f"count by (weights) ({weighed})"},
        ).span(12),
    ]


def traffic() -> list[timeseries.Panel]:
    failed = rate("requests_total", labels='outcome=~"error|unavailable|overloaded"')
    return [
        panel(
            "Throughput",
            "short",
            "Tokens a second, over all replicas.",
            {"generated": rate("generated_tokens_total"), "prompt": rate("prompt_tokens_total")},
        ),
        panel(
            "Tokens/s per user",
            "short",
            "The inverse of the mean time per output token.",
            {"tokens/s": f"1 / ({mean('time_per_output_token')})"},
        ),
        panel(
            "Requests",
            "reqps",
            "Calls that ended, by outcome.",
            {"{{outcome}}": rate("requests_total", "outcome")},
        ),
        panel(
            "Errors",
            "percentunit",
            "Calls that failed or were refused through no fault of the caller.",
            {"share of calls": f"{failed} / {rate('requests_total')}"},
        ),
    ]


def latency() -> list[timeseries.Panel]:
    histograms = {
        "time_to_first_token": "From a call's arrival to an output's first token.",
        "time_per_output_token": "An output's mean time for a token after its first.",
        "chunk_gap": "The pause between two chunks, however many tokens they carry.",
        "request_duration": "A successful call, from arrival to end.",
    }
    return [
        panel(name.replace("_", " ").capitalize(), "s", description, percentiles(name))
        for name, description in histograms.items()
    ]


def capacity() -> list[timeseries.Panel]:
    return [
        panel(
            "Queue",
            "short",
            "Requests in the replicas, and calls open in the routers.",
            {
                "queued": total("requests_queued"),
                "running": total("requests_running"),
                "open": total("open_requests"),
            },
        ),
        panel("Queue time", "s", "From arrival to first admission.", percentiles("queue")),
        panel(
            "KV pages",
            "short",
            "Cached pages hold prefixes, and are taken back when no page is free.",
            {"{{state}}": total("kv_pages", "state")},
        ),
        panel(
            "Cache hits",
            "percentunit",
            "Prompt tokens found in the prefix cache.",
            {"share of tokens": f"{rate('cached_tokens_total')} / {rate('prompt_tokens_total')}"},
        ),
        panel(
            "Snapshots",
            "short",
            "Slots for recurrent state in the prefix cache. Other models have none.",
            {"{{state}}": total("snapshots", "state")},
        ),
        panel(
            "Snapshot misses",
            "percentunit",
            "Prompt tokens that ran again for lack of a snapshot, though their pages were cached.",
            {
                "share of tokens": f"{rate('snapshot_missed_tokens_total')} / "
                f"{rate('prompt_tokens_total')}"
            },
        ),
    ]


def speculation() -> list[timeseries.Panel]:
    rounds = rate("speculation_rounds_total")
    hits, trees = rate("tree_hits_total", "drafter"), rate("trees_total", "drafter")
    return [
        panel(
            "Tokens a round",
            "short",
            "For each request, with the round's own token. Plain decoding gives 1.",
            {"tokens": f"1 + {rate('speculation_accepted_total')} / {rounds}"},
        ),
        panel(
            "Likeliest draft accepted",
            "percentunit",
            "The share of trees. Unlike the other panels, it does not fall with the node budget.",
            {"{{drafter}}": f"{hits} / {trees}"},
        ),
        panel(
            "Acceptance by depth",
            "percentunit",
            "The share of a request's rounds that accept a draft token at this depth.",
            {"{{depth}}": f"{rate('accepted_by_depth_total', 'depth')} / scalar({rounds})"},
        ),
        panel(
            "Acceptance by drafter",
            "short",
            "Accepted draft tokens a round, by drafter, estimated from a sample of rounds.",
            {"{{drafter}}": f"{rate('drafts_accepted_total', 'drafter')} / scalar({rounds})"},
        ),
        panel(
            "Node budget",
            "short",
            "The nodes allowed to the latest widest tree, root included. 1 means no drafting.",
            {"{{instance}}": series("node_budget")},
        ),
    ]


def rounds() -> list[timeseries.Panel]:
    return [
        panel("Round time", "s", "Rounds with prefill count too.", percentiles("round")),
        panel(
            "Draft, verify and handover time",
            "s",
            "The mean time of each stage, over a sample of rounds.",
            {"{{stage}}": mean("round_stage", "stage")},
        ),
        panel(
            "Rows a round",
            "short",
            "Prompt tokens and tree nodes in a pass of the target.",
            {"rows": f"{rate('target_rows_total')} / {rate('rounds_total')}"},
        ),
        panel(
            "Link in use",
            "short",
            "Replicas whose workers are linked, by kind. On one GPU it should be cuda-ipc.",
            {"{{kind}}": total("link", "kind")},
        ),
    ]


def faults() -> list[timeseries.Panel]:
    fresh = f"resets({series('rounds_total')}[$__rate_interval])"
    return [
        panel(
            "Replicas",
            "short",
            "The most that any router sees in each state.",
            {"{{state}}": f"max by (state) ({series('replicas')})"},
        ),
        panel(
            "Restarts",
            "short",
            "Services that a supervisor restarted, and replicas that began counting anew.",
            {"{{service}}": events("restarts_total", "service"), "replica": f"sum({fresh})"},
        ),
        panel(
            "Interrupted requests",
            "short",
            "Moved to another replica, or put back in the queue. The caller sees a pause.",
            {name: events(f"{name}_total") for name in ("failovers", "retractions", "preemptions")},
        ),
        panel(
            "Draft faults",
            "short",
            "Trees lost to NaN or infinite draft logits.",
            {"trees": events("draft_faults_total")},
        ),
    ]


def dashboard_json() -> str:
    # One at a time, so that no panel sums over models. Empty, it matches a local server.
    namespace = (
        dashboard.QueryVariable("namespace")
        .label("Namespace")
        .datasource(SOURCE)
        .query("label_values(longstride_info, namespace)")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    )
    board = (
        dashboard.Dashboard("Longstride")
        .uid("longstride")
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Source").type("prometheus")
        )
        .with_variable(namespace)
    )
    ids = count(1)
    for row in traffic, latency, capacity, speculation, rounds, faults, model:
        board.with_row(dashboard.Row(row.__name__.capitalize()).id(next(ids)))
        for each in row():
            board.with_panel(each.id(next(ids)))
    return JSONEncoder(sort_keys=True, indent=1).encode(board.build()) + "\n"


def operator_rules() -> str:
    groups = re.sub(r"(?m)^#.*\n", "", (HERE / "alerts.yaml").read_text())
    return (
        "# Generated from deploy/grafana/alerts.yaml by `make dashboard`.\n"
        "apiVersion: monitoring.coreos.com/v1\n"
        "kind: PrometheusRule\n"
        "metadata:\n  name: longstride\n"
        f"spec:\n{textwrap.indent(groups, '  ')}"
    )


def generated_files() -> dict[Path, str]:
    return {
        HERE / "dashboards/longstride.json": dashboard_json(),
        HERE.parent / "k8s/components/prometheus-operator/rules.yaml": operator_rules(),
    }


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
