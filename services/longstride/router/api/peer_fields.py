"""The request fields that vLLM and SGLang add to the APIs, where we spell them otherwise or not."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from longstride.router.api.json_body import JsonObject
from longstride.router.errors import refused, unsupported

# Their spelling, and ours.
_ALIASES = {
    "no_stop_trim": "include_stop_str_in_output",
    "ebnf": "grammar",
    "guided_grammar": "grammar",
    "guided_regex": "regex",
    "guided_json": "json_schema",
    "extra_key": "cache_salt",
    "rid": "request_id",
}
# These choose how a peer computes or sends an output, and not what it is.
_WITHOUT_EFFECT = {
    *("guided_decoding_backend", "spaces_between_special_tokens", "stream_reasoning"),
    *("stream_interval", "session_id"),
}
# These would change the output. Each is refused unless it is null, false, empty or given here.
_NEUTRAL_VALUES: dict[str, Any] = {"best_of": 1, "length_penalty": 1} | dict.fromkeys(
    [
        *("use_beam_search", "bad_words", "allowed_token_ids", "stop_regex", "watermarking"),
        *("truncate_prompt_tokens", "thinking_token_budget", "repetition_detection"),
        *("logits_processors", "custom_logit_processor", "custom_params", "vllm_xargs"),
        *("chat_template", "documents", "input_ids", "prompt_embeds", "lora_path"),
        *("session_params", "kv_transfer_params", "structural_tag", "guided_whitespace_pattern"),
        *("logprob_token_ids", "return_tokens_as_token_ids", "return_token_offsets"),
        *("return_prompt_text", "return_hidden_states", "return_routed_experts"),
    ]
)
# A zero in these is a value like any other.
_COUNTS = ("truncate_prompt_tokens", "thinking_token_budget")

Choices = Annotated[list[str], Field(min_length=1, max_length=10_000, fail_fast=True)]


def adopt_peer_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a body's top-level fields in our spelling, or refuse one that we cannot follow."""
    for name in fields.keys() & _NEUTRAL_VALUES.keys():
        value = fields.pop(name)
        is_set = value is not None if name in _COUNTS else bool(value)
        if is_set and value != _NEUTRAL_VALUES[name]:
            raise unsupported(name)
    for name in fields.keys() & _WITHOUT_EFFECT:
        del fields[name]
    for theirs, ours in _ALIASES.items():
        if (value := fields.pop(theirs, None)) is not None:
            if fields.get(ours) not in (None, value):
                raise refused(theirs, f"and {ours} are the same field: send one")
            fields[ours] = value
    return fields


class StructuredOutputs(JsonObject):
    """vLLM's `structured_outputs`."""

    neutral_values: ClassVar = {
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
        "whitespace_pattern": (),
        "structural_tag": (),
    }

    json_schema: Any = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    grammar: str | None = None
    choice: Choices | None = None
