"""The GPU time of each kernel in a round, with both workers in one process.

    python benchmarks/profile_round.py plain dflash-64 --users 1 32

The names are round_time.py's. A kernel may start early and wait for the one before it, so it is
charged only from that one's end. With the idle time between kernels, these add up to the round's,
less the handover.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
from round_time import resolve
from torch.profiler import ProfilerActivity, profile

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.rig import Rig, job

ROUNDS = 10


def load(name, users):
    with tempfile.TemporaryDirectory() as folder:
        return Rig(device="cuda", max_running_requests=users, **resolve(name, Path(folder)))


def timeline(rig, users, prompt):
    """(kernel, start, end) in microseconds, over ROUNDS rounds of decoding."""
    prompts = torch.randint(rig.replica.vocab_size, [users, prompt]).tolist()
    outcomes = [rig.submit(job(tokens, 1024)) for tokens in prompts]
    while min(len(outcome.tokens) for outcome in outcomes) < 64:
        rig.step()
    torch.cuda.synchronize()  # A step leaves the next round enqueued.
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(ROUNDS):
            rig.step()
        torch.cuda.synchronize()
    for outcome in outcomes:
        rig.scheduler.end(outcome.request)
    rig.run()
    on_gpu = (event for event in trace.events() if event.device_type.name == "CUDA")
    spans = ((event.name, event.time_range.start, event.time_range.end) for event in on_gpu)
    return sorted(spans, key=lambda span: span[2])


def breakdown(title, spans):
    times, launches, previous = Counter(), Counter(), spans[0][1]
    for name, start, end in spans:
        label = re.sub(r"void |at::native::|\(anonymous namespace\)::", "", name)[:70]
        times[label] += end - max(start, previous)
        times["(idle)"] += max(start - previous, 0)
        launches[label] += 1
        previous = end
    print(f"{title}: {times.total() / ROUNDS:.0f} microseconds a round; each kernel's, launches")
    for label, time in times.most_common(24):
        print(f"{time / ROUNDS:8.0f}{launches[label] / ROUNDS:6.0f}  {label}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", metavar="SERVER[@SHAPE]")
    parser.add_argument("--users", type=int, nargs="+", default=[1])
    parser.add_argument("--prompt", type=int, default=512, help="its tokens")
    args = parser.parse_args()
    for name in args.names:
        rig = load(name, max(args.users))
        for users in args.users:
            breakdown(f"{name}, {users} request(s)", timeline(rig, users, args.prompt))


if __name__ == "__main__":
    main()
