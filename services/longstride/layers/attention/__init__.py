"""The kinds of attention, registered under their names in a config's `layer_types`."""

from collections.abc import Callable
from typing import Any

from longstride.layers.attention import gated_delta_net, gqa
from longstride.layers.attention.base import AttentionConfig
from longstride.layers.rotary import RopeConfig

# Each reads one layer's settings from a transformers config, and raises ValueError for bad ones.
ATTENTION_KINDS: dict[str, Callable[[Any, RopeConfig], AttentionConfig]] = {
    "full_attention": gqa.read_full,
    "sliding_attention": gqa.read_sliding,
    "linear_attention": gated_delta_net.read_config,
}
