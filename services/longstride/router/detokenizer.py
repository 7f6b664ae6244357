"""Turns an output's tokens into text as they arrive, up to its first stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from longstride.router.chat import END_THINK, HERMES, THINK
from longstride.router.jobs import Prepared
from longstride.router.vocabulary import Vocabulary


def unfinished_marker(text: str, markers: Sequence[str]) -> int:
    """Where the longest end of `text` that could grow into a marker starts, or `len(text)`."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker)), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest


class Detokenizer:
    """Works a token at a time, so that the result does not depend on how rounds cut the output."""

    def __init__(self, prepared: Prepared, vocabulary: Vocabulary) -> None:
        self.stopped = False
        self._backend, self._any_word = vocabulary.backend, vocabulary.any_word
        self._stops = [stop for stop in prepared.request.stop if stop]
        self._unchecked = prepared.job.min_tokens  # Tokens left in which no stop string counts.
        self._silent = vocabulary.special_ids | set(prepared.job.stop_token_ids)
        if prepared.request.messages:  # Some tokenizers call the parser's markers special.
            markers = (THINK, END_THINK, HERMES.opener, HERMES.closer)
            self._silent -= {vocabulary.added_ids.get(marker) for marker in markers}
        # SentencePiece drops the space that opens a text, but a completion continues one.
        self._stream = DecodeStream(None if prepared.request.messages else self._any_word)
        self._incomplete: list[int] = []  # Tokens that end inside a character.
        self._held = ""  # Text that may be the start of a stop string.

    def add(self, token_ids: Sequence[int]) -> tuple[str, int]:
        """The text that is now safe to send, and how many of the tokens belong to the output."""
        pieces = []
        for token in token_ids:
            pieces.append(self._release("" if token in self._silent else self._decode(token)))
            if self.stopped:
                break
        return "".join(pieces), len(pieces)

    def finish(self) -> str:
        """What was held back in vain."""
        if self.stopped:
            return ""
        text = self._release(self._flush())
        return text + self._held

    def _decode(self, token: int) -> str:
        self._incomplete.append(token)
        try:
            text = self._stream.step(self._backend, token)
        except Exception:  # With byte fallback, a bad byte changes text that is already out.
            self._stream = DecodeStream(self._any_word)
            return self._flush()
        if text is None:
            return ""
        self._incomplete.clear()
        return text

    def _flush(self) -> str:
        text = self._backend.decode(self._incomplete, skip_special_tokens=False)
        self._incomplete.clear()
        return text

    def _release(self, piece: str) -> str:
        self._unchecked -= 1
        if not self._stops or self._unchecked >= 0:
            return piece
        text = self._held + piece
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = unfinished_marker(text, self._stops)
        self._held = text[safe:]
        return text[:safe]
