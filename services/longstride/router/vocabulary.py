"""Text to token ids, and token ids to bytes."""

from collections.abc import Sequence

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from longstride.router.errors import invalid
from longstride.v1.inference_pb2 import Logprob
from longstride.v1.job_pb2 import Score

LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class Vocabulary:
    def __init__(self, backend: Tokenizer) -> None:
        self.backend = backend
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.added_ids = {token.content: id for id, token in added.items()}
        self.any_word = self.backend.encode("a", add_special_tokens=False).ids
        # The tokenizer itself cannot spell a token that holds part of a character.
        self._bytes = LLTokenizer(self.backend.to_str(), eos_token=0, slices=[])
        self._longest_token = max(map(len, self.backend.get_vocab()))

    def encode(self, param: str, text: str, context: int, add_special: bool = False) -> list[int]:
        """Text that cannot fit in `context` tokens is refused without being tokenised."""
        if len(text) > context * self._longest_token:
            problem = f"has {len(text)} characters, more than the context of {context} tokens holds"
            raise invalid(param, problem, "context_length_exceeded")
        # Unlike `encode`, this releases the GIL.
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special)[0].ids

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for an id that only pads the model's embedding."""
        known = token_id < self._bytes.vocab_size
        return self._bytes.decode_bytes([token_id]) if known else b""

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
