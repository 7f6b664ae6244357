"""Picks the log-probabilities of a reply's text from those of all its tokens."""

from bisect import bisect_left
from itertools import accumulate

from longstride.router.api.blocks import encode_json
from longstride.router.api.openai_base import token_text
from longstride.v1.inference_pb2 import GenerateResponse, Logprob


class TextLogprobs:
    """Leaves out the tokens of reasoning, markers, tool calls and the end of the sequence.

    A response's text may lag behind its tokens, so tokens wait here until their text has come.
    """

    def __init__(self) -> None:
        self._tokens: list[bytes] = []
        self._entries: list[bytes] = []  # The JSON for each of `_tokens`.

    def take(self, response: GenerateResponse) -> list[bytes]:
        """Return the JSON for each token of the text of the output's next response."""
        for entry in response.logprobs:
            top = [_fields(each) for each in entry.top]
            self._tokens.append(entry.token)
            self._entries.append(encode_json(_fields(entry) | {"top_logprobs": top}))
        if response.text:
            start, end = self._locate(response.reasoning_content.encode(), response.text.encode())
        elif response.reasoning_content or response.tool_calls:
            start = end = len(self._tokens)
        else:
            return []
        entries = self._entries[start:end]
        del self._tokens[:end], self._entries[:end]
        return entries

    def _locate(self, reasoning: bytes, text: bytes) -> tuple[int, int]:
        """Return the range of the waiting tokens that spell `text`, which follows `reasoning`."""
        raw, offsets = b"".join(self._tokens), [0, *accumulate(map(len, self._tokens))]
        earliest = max(0, raw.find(reasoning) + len(reasoning))
        for index in range(bisect_left(offsets, earliest), len(self._tokens)):
            if raw.startswith(text, offsets[index]):
                return index, bisect_left(offsets, offsets[index] + len(text))
        # The text begins inside a token, such as one whose space was dropped.
        position = max(raw.find(text, earliest), earliest)
        first = bisect_left(offsets, position + 1) - 1
        return first, bisect_left(offsets, position + len(text))


def _fields(entry: Logprob) -> dict[str, object]:
    return {"token": token_text(entry), "logprob": entry.logprob, "bytes": list(entry.token)}
