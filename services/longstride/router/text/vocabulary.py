"""Text to token ids, and token ids to bytes."""

import random
from collections.abc import Sequence

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from longstride.router.errors import too_long
from longstride.v1.inference_pb2 import Logprob
from longstride.v1.job_pb2 import Score

LEAST_LOGPROB = -9999.0  # JSON has no infinity.
# A text may have the larger of these many characters. Real text has 3 to 10 a token.
MAX_CHARS, MAX_CHARS_PER_TOKEN = 2**21, 16
# A long text's tokens are counted a piece at a time. A cut adds fewer tokens than the slack.
_PIECE, _SLACK = 2**15, 64
# An estimate tokenises `_SAMPLE` characters of every `_STRIDE`.
_SAMPLE, _STRIDE = 2**7, 2**13


class Vocabulary:
    def __init__(self, backend: Tokenizer) -> None:
        self.backend = backend
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.added_ids = {token.content: id for id, token in added.items()}
        # The tokenizer itself cannot spell a token that holds part of a character.
        self._bytes = LLTokenizer(self.backend.to_str(), eos_token=0, slices=[])
        self._longest_token = max(map(len, self.backend.get_vocab()))
        self._spelt: dict[int, bytes] = {}
        self._word = tokenize(backend, "a")
        self._word_text = backend.decode(self._word, skip_special_tokens=False)
        spaced = tokenize(backend, " a")
        in_full = b"".join(map(self.token_bytes, spaced))
        self.drops_first_space = backend.decode(spaced, False).encode() != in_full

    def encode(self, param: str, text: str, context: int, add_special: bool = False) -> list[int]:
        """Text that is far from fitting in `context` tokens is refused before it is tokenised."""
        most = min(context * self._longest_token, max_chars(context))
        check_chars(param, len(text), most, context)
        check_tokens(self.backend, param, text, context)
        return tokenize(self.backend, text, add_special)

    def token_bytes(self, token_id: int) -> bytes:
        """As in the middle of a text. Empty for an id that only pads the model's embedding."""
        if (data := self._spelt.get(token_id)) is None:
            text = self.backend.decode([*self._word, token_id], skip_special_tokens=False)
            data = text.removeprefix(self._word_text).encode()
            if "\ufffd" in text:
                # llguidance drops the byte 0xFF, which is its own mark of a special token.
                data = self._bytes.decode_bytes([token_id]) or b"\xff"
            self._spelt[token_id] = data
        return data

    def logprobs(self, token_ids: Sequence[int], scores: Sequence[Score]) -> list[Logprob]:
        """One for each of `token_ids`; scores beyond them are dropped."""
        return [
            self._logprob(
                token_id,
                score.logprob,
                list(map(self._logprob, score.top_token_ids, score.top_logprobs)),
            )
            for token_id, score in zip(token_ids, scores, strict=False)
        ]

    def _logprob(self, token_id: int, value: float, top: Sequence[Logprob] = ()) -> Logprob:
        token = self.token_bytes(token_id)
        return Logprob(token_id=token_id, token=token, logprob=max(LEAST_LOGPROB, value), top=top)


def max_chars(context: int) -> int:
    return max(MAX_CHARS, MAX_CHARS_PER_TOKEN * context)


def check_chars(param: str, count: int, most: int, context: int) -> None:
    if count > most:
        problem = f"has {count} characters, more than the context allows: {most}"
        raise too_long(param, problem, context)


def tokenize(backend: Tokenizer, text: str, add_special: bool = False) -> list[int]:
    # Unlike `encode`, this releases the GIL.
    return backend.encode_batch_fast([text], add_special_tokens=add_special)[0].ids


def estimate_tokens(backend: Tokenizer, text: str) -> float:
    """From a sample, taken at random so that no text can be made to look shorter than it is."""
    starts = range(0, len(text), _STRIDE)
    places = (start + random.randrange(min(_STRIDE, len(text) - start)) for start in starts)
    sample = "".join(text[place : place + _SAMPLE] for place in places)
    return len(tokenize(backend, sample)) * len(text) / len(sample)


def check_tokens(backend: Tokenizer, param: str, text: str, context: int) -> None:
    """Refuses a text of many more than `context` tokens, having tokenised little more than those.

    The estimate spares a text that fits from being tokenised twice.
    """
    if len(text) <= _PIECE or estimate_tokens(backend, text) <= context:
        return
    least = 0
    for start in range(0, len(text), _PIECE):
        least += len(tokenize(backend, text[start : start + _PIECE])) - _SLACK
        if least > context:
            raise too_long(param, f"has at least {least} tokens", context)
