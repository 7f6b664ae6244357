"""The GPU time of each kernel in a round, with both workers in one process.

    python benchmarks/profile_round.py plain dflash-64

The names are round_time.py's. Kernels overlap, so their times add up to more than the round's.
"""

import re
import sys
import tempfile
from pathlib import Path

import torch
from round_time import resolve
from torch.profiler import ProfilerActivity, profile

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from rig import Rig, job

ROUNDS = 10


def breakdown(name, users=1):
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(device="cuda", max_running_requests=256, **resolve(name, Path(folder)))
    for _ in range(users):
        rig.submit(job(torch.randint(rig.replica.vocab_size, [512]).tolist(), 4096))
    for _ in range(ROUNDS):
        rig.step()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(ROUNDS):
            rig.step()
    print(f"{name}, {users} request(s): microseconds a round, launches a round")
    for event in sorted(trace.key_averages(), key=lambda event: -event.device_time_total)[:24]:
        label = re.sub(r"void |at::native::|\(anonymous namespace\)::", "", event.key)[:70]
        print(f"{event.device_time_total / ROUNDS:8.0f}{event.count / ROUNDS:6.0f}  {label}")
    return rig


if __name__ == "__main__":
    for name in sys.argv[1:]:
        breakdown(name)
