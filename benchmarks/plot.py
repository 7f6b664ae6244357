"""Draws the JSON of sweep.py.

python benchmarks/plot.py bench.json bench.svg
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def title(report):
    lines = [
        f"{report['model']} ({report['dtype']}) on {report['device']}",
        f"drafter: {report['drafter']}; {report['prompts']}",
    ]
    if length := report["simulated_accept_length"]:
        lines.insert(0, f"SIMULATED: random weights, up to {length} tokens a round")
    return "\n".join(lines)


def draw(report):
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    styles = ("#0b62c4", "o-", 7), ("#666666", "s--", -14)
    for (name, points), (color, line, lift) in zip(report["curves"].items(), styles, strict=True):
        places = [(point["total_tokens_per_s"], point["user_tokens_per_s"]) for point in points]
        axes.plot(*zip(*places, strict=True), line, color=color, label=name)
        for point, place in zip(points, places, strict=True):
            offset = {"xytext": (0, lift), "textcoords": "offset points", "ha": "center"}
            axes.annotate(point["concurrency"], place, color=color, fontsize=9, **offset)
    axes.margins(0.1)
    axes.set(xlabel="tokens/s in total", ylabel="tokens/s per user", xlim=0, ylim=0)
    axes.set_title(title(report), fontsize=10, wrap=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(title="numbers are users at once")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, help="its ending chooses the format")
    args = parser.parse_args()
    draw(json.loads(args.results.read_text())).savefig(args.picture)
    print(f"wrote {args.picture}")


if __name__ == "__main__":
    main()
