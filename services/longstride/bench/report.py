"""Turns timings into figures, and figures into a table."""

import json
import statistics
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from longstride.bench.timing import Timing
from longstride.cli.terminal import printable

# Key: (heading, format).
COLUMNS = {
    "requests": ("requests", "d"),
    "user_tokens_per_s": ("tokens/s\nper user", ".1f"),
    "total_tokens_per_s": ("tokens/s\ntotal", ".1f"),
    "first_token_ms": ("first\ntoken ms", ".1f"),
    "tokens_per_round": ("tokens\na round", ".2f"),
    "round_ms": ("ms a\nround", ".2f"),
    "cached_share": ("prompt\ncached", ".0%"),
}


def summarise(timings: list[Timing]) -> dict[str, Any]:
    """Decoding figures leave out each request's first token, which its prefill gives."""
    seconds = sum(timing.last_chunk - timing.first_chunk for timing in timings)
    decoded = sum(max(timing.tokens - 1, 0) for timing in timings)
    rounds = sum(timing.rounds for timing in timings)
    prompt_tokens = sum(timing.prompt_tokens for timing in timings)
    return {
        "requests": len(timings),
        "prompt_tokens": prompt_tokens,
        "output_tokens": sum(timing.tokens for timing in timings),
        "rounds": rounds,
        "user_tokens_per_s": decoded / seconds if rounds and seconds else None,
        "first_token_ms": 1000 * statistics.median(t.first_chunk - t.sent for t in timings),
        "tokens_per_round": decoded / rounds if rounds else None,
        "round_ms": 1000 * seconds / rounds if rounds and seconds else None,
        "cached_share": sum(timing.cached_tokens for timing in timings) / prompt_tokens,
    }


def print_report(report: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for line in _heading(report):
        console.print(printable(line), soft_wrap=True)
    table = Table("concurrency", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading, _ in COLUMNS.values():
        table.add_column(heading, justify="right", no_wrap=True)
    for result in report["results"]:
        table.add_row(str(result["concurrency"]), *_cells(result), style="bold")
        for name, figures in result["categories"].items():
            table.add_row(f"  {printable(name)}", *_cells(figures))
    console.print(table)


def _heading(report: dict[str, Any]) -> list[str]:
    lines = [
        f"{report['model']} on {report['device']}, {report['dtype']}, "
        f"drafter: {report['drafter'] or 'none'}",
        f"{report['api']}, prompts: {report['prompts']}, options: {json.dumps(report['options'])}",
    ]
    if report["simulated"]:
        length = report["simulated_accept_length"]
        lines.append("SIMULATED: random weights" + (f", {length} tokens a round" if length else ""))
    return lines


def _cells(figures: dict[str, Any]) -> list[str]:
    return [
        "-" if figures.get(key) is None else format(figures[key], spec)
        for key, (_, spec) in COLUMNS.items()
    ]
