"""Checks that lm-eval scores a running server as it scores transformers in float32.

Needs `pip install 'lm-eval[api,hf]'`, and a server in float32.
"""

import argparse
import os
import sys
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

TASKS = ["quiz_choice", "quiz_generation"]
TOLERANCE = 1e-3  # Of a log-likelihood.


def evaluate(backend, settings):
    tasks = TaskManager(include_path=".", include_defaults=False)
    report = simple_evaluate(
        backend, settings, TASKS, batch_size=8, device="cpu", task_manager=tasks
    )
    scores = {
        f"{task} {metric}": float(report["results"][task][f"{metric},none"])
        for task in TASKS
        for metric in report["higher_is_better"][task]
    }
    choices, texts = (
        [answer for sample in report["samples"][task] for answer in sample["filtered_resps"]]
        for task in TASKS
    )
    return scores, choices, texts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the Hugging Face name that the server was started with")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    args = parser.parse_args()
    os.chdir(Path(__file__).parent)  # The tasks name their data by a relative path.

    server = {"model": args.model, "base_url": f"{args.url}/v1/completions"}
    scores, choices, texts = evaluate("local-completions", server)
    reference = {"pretrained": args.model, "dtype": "float32"}
    true_scores, true_choices, true_texts = evaluate("hf", reference)

    for name, score in scores.items():
        print(f"{name}: server {score:.4f}, transformers {true_scores[name]:.4f}")
    gap = max(abs(a[0] - b[0]) for a, b in zip(choices, true_choices, strict=True))
    same = sum(a == b for a, b in zip(texts, true_texts, strict=True))
    print(f"{len(choices)} log-likelihoods differ by at most {gap:.1e}")
    print(f"{same} of {len(texts)} generated texts are equal")
    if scores != true_scores or gap > TOLERANCE or same < len(texts):
        sys.exit("the backends differ")


if __name__ == "__main__":
    main()
