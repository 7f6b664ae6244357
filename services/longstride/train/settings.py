"""What a training run is asked to do."""

from dataclasses import dataclass
from pathlib import Path

# The trainable drafters, named here so that `--help` need not import torch.
METHODS = ("dflash", "dflash2", "dspark", "eagle3")


@dataclass(frozen=True)
class Training:
    model: str
    method: str
    output: Path
    prompts: Path | None = None
    chat_template: str | None = None
    chat_template_kwargs: str | None = None
    minutes: float = 20
    answers: int | None = None  # in place of generation's share of the minutes
    steps: int | None = None  # in place of the rest
    overwrite: bool = False
    revision: str | None = None
    device: str = "auto"
    gpu_memory_utilization: float = 0.9
    seed: int = 0
