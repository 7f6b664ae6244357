"""Where the tests find files of the repository."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SHAPES = ROOT / "benchmarks" / "shapes"
TEMPLATES = Path(__file__).parent  # hermes.jinja and llama.jinja
