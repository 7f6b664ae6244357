"""Mistral: Llama, except that a `sliding_window` applies to every layer."""

from longstride.models.llama import Llama


class Mistral(Llama):
    model_type = "mistral"
    default_layer_type = "sliding_attention"
