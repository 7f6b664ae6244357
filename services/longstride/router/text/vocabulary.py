"""Converts text to token ids at a bounded cost, and token ids to bytes."""

import random
from collections.abc import Sequence

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from longstride.router.errors import too_long
from longstride.v1.inference_pb2 import Logprob
from longstride.v1.job_pb2 import Score

MIN_LOGPROB = -9999.0  # JSON has no infinity.
# The larger of these two limits applies to a text. Real text has 3 to 10 characters a token.
MAX_CHARS, MAX_CHARS_PER_TOKEN = 2**21, 16
# A long text's tokens are counted a piece at a time, and each cut may add a few tokens.
_PIECE_CHARS, _MAX_TOKENS_PER_CUT = 2**15, 64
# An estimate tokenizes `_SAMPLE_CHARS` characters of every `_STRIDE_CHARS`.
_SAMPLE_CHARS, _STRIDE_CHARS = 2**7, 2**13


class Vocabulary:
    """A model's tokenizer, as the router uses it for prompts, output text and log-probabilities."""

    def __init__(self, backend: Tokenizer) -> None:
        self.backend = backend
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        # The tokenizer itself cannot spell a token that holds part of a character.
        self._ll_tokenizer = LLTokenizer(self.backend.to_str(), eos_token=0, slices=[])
        self._max_token_chars = max(map(len, self.backend.get_vocab()))
        self._bytes_cache: dict[int, bytes] = {}
        # A token is decoded after this word, so that it keeps its leading space.
        self._prefix_ids = tokenize(backend, "a")
        self._prefix_text = backend.decode(self._prefix_ids, skip_special_tokens=False)
        spaced = tokenize(backend, " a")
        with_space = b"".join(map(self.token_bytes, spaced))
        self.drops_first_space = backend.decode(spaced, False).encode() != with_space

    def encode(
        self, param: str, text: str, max_model_len: int, add_special: bool = False
    ) -> list[int]:
        """Tokenize the request's field `param`, or refuse it early if it is far too long."""
        limit = min(max_model_len * self._max_token_chars, max_chars(max_model_len))
        check_num_chars(param, len(text), limit, max_model_len)
        check_num_tokens(self.backend, param, text, max_model_len)
        return tokenize(self.backend, text, add_special)

    def decode(self, token_ids: list[int]) -> str:
        """Return the text of a whole prompt, with its special tokens."""
        return self.backend.decode_batch([token_ids], False)[
            0
        ]  # Only the batch form frees the GIL.

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's bytes in mid-text, or none if its id only pads the embedding."""
        if (data := self._bytes_cache.get(token_id)) is None:
            text = self.backend.decode([*self._prefix_ids, token_id], skip_special_tokens=False)
            data = text.removeprefix(self._prefix_text).encode()
            if "\ufffd" in text:
                # llguidance drops the byte 0xFF, which is its own mark of a special token.
                data = self._ll_tokenizer.decode_bytes([token_id]) or b"\xff"
            self._bytes_cache[token_id] = data
        return data

    def logprobs(self, token_ids: Sequence[int], scores: Sequence[Score]) -> list[Logprob]:
        """Return a Logprob for each of `token_ids`. Scores beyond them are dropped."""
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
        return Logprob(token_id=token_id, token=token, logprob=max(MIN_LOGPROB, value), top=top)


def max_chars(max_model_len: int) -> int:
    return max(MAX_CHARS, MAX_CHARS_PER_TOKEN * max_model_len)


def check_num_chars(param: str, num_chars: int, limit: int, max_model_len: int) -> None:
    if num_chars > limit:
        problem = f"has {num_chars} characters, more than the context allows: {limit}"
        raise too_long(param, problem, max_model_len)


def tokenize(backend: Tokenizer, text: str, add_special: bool = False) -> list[int]:
    # Unlike `encode`, this releases the GIL.
    return backend.encode_batch_fast([text], add_special_tokens=add_special)[0].ids


def estimate_tokens(backend: Tokenizer, text: str) -> float:
    """Estimate a text's tokens from a sample, which is random so that no text can look shorter."""
    starts = range(0, len(text), _STRIDE_CHARS)
    offsets = (start + random.randrange(min(_STRIDE_CHARS, len(text) - start)) for start in starts)
    sample = "".join(text[offset : offset + _SAMPLE_CHARS] for offset in offsets)
    return len(tokenize(backend, sample)) * len(text) / len(sample)


def check_num_tokens(backend: Tokenizer, param: str, text: str, max_model_len: int) -> None:
    """Refuse a text that is far longer than the context, tokenizing little more than fits.

    The estimate spares a text that fits from being tokenized twice.
    """
    if len(text) <= _PIECE_CHARS or estimate_tokens(backend, text) <= max_model_len:
        return
    lower_bound = 0
    for start in range(0, len(text), _PIECE_CHARS):
        piece = text[start : start + _PIECE_CHARS]
        lower_bound += len(tokenize(backend, piece)) - _MAX_TOKENS_PER_CUT
        if lower_bound > max_model_len:
            raise too_long(param, f"has at least {lower_bound} tokens", max_model_len)
