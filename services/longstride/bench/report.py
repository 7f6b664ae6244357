"""Computes a benchmark's statistics from its timings, and prints them as a table."""

import json
import statistics
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from longstride.bench.timing import Timing
from longstride.client.printable import printable

# The table's heading and number format for each key of a result.
COLUMNS = {
    "requests": ("requests", "d"),
    "user_tokens_per_s": ("tokens/s\nper user", ".1f"),
    "total_tokens_per_s": ("tokens/s\ntotal", ".1f"),
    "first_token_ms": ("first\ntoken ms", ".1f"),
    "tokens_per_round": ("tokens\na round", ".2f"),
    "round_ms": ("ms a\nround", ".2f"),
    "cached_share": ("prompt\ncached", ".0%"),
}


def summarize(timings: list[Timing]) -> dict[str, Any]:
    """Aggregate timings. Decode rates exclude each first token, which comes from the prefill."""
    decode_seconds = sum(timing.last_chunk_at - timing.first_chunk_at for timing in timings)
    num_decoded = sum(max(timing.completion_tokens - 1, 0) for timing in timings)
    num_rounds = sum(timing.num_rounds for timing in timings)
    prompt_tokens = sum(timing.prompt_tokens for timing in timings)
    has_decode_time = num_rounds > 0 and decode_seconds > 0
    return {
        "requests": len(timings),
        "prompt_tokens": prompt_tokens,
        "output_tokens": sum(timing.completion_tokens for timing in timings),
        "rounds": num_rounds,
        "user_tokens_per_s": num_decoded / decode_seconds if has_decode_time else None,
        "first_token_ms": 1000 * statistics.median(t.first_chunk_at - t.sent_at for t in timings),
        "tokens_per_round": num_decoded / num_rounds if num_rounds else None,
        "round_ms": 1000 * decode_seconds / num_rounds if has_decode_time else None,
        "cached_share": sum(timing.cached_tokens for timing in timings) / prompt_tokens,
    }


def print_report(report: dict[str, Any]) -> None:
    """Print a table with a row for each concurrency, and below it a row for each category."""
    console = Console(markup=False, emoji=False, highlight=False)
    for line in _heading(report):
        console.print(printable(line), soft_wrap=True)
    table = Table("concurrency", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading, _ in COLUMNS.values():
        table.add_column(heading, justify="right", no_wrap=True)
    for result in report["results"]:
        table.add_row(str(result["concurrency"]), *_cells(result), style="bold")
        for name, stats in result["categories"].items():
            table.add_row(f"  {printable(name)}", *_cells(stats))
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


def _cells(stats: dict[str, Any]) -> list[str]:
    return [
        "-" if stats.get(key) is None else format(stats[key], spec)
        for key, (_, spec) in COLUMNS.items()
    ]
