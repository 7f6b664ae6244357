"""Turns an output's tokens into text as they arrive, up to the first stop string in its answer."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from longstride.router.formats.parser import ReplyParser
from longstride.router.jobs import Prepared
from longstride.router.limits import MAX_STOP_CHARS
from longstride.router.text.chat import MARKERS, Thinking
from longstride.router.text.vocabulary import Vocabulary
from longstride.v1.inference_pb2 import GenerateResponse

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Works a token at a time, so that the result does not depend on how rounds cut the output."""

    def __init__(self, prepared: Prepared, vocabulary: Vocabulary) -> None:
        self.stopped = False
        self._vocabulary = vocabulary
        self._stops = sorted(stop for stop in prepared.request.stop if stop)
        self._unchecked = prepared.job.min_tokens  # Tokens left in which no stop string counts.
        self._stop_ids = frozenset(prepared.job.stop_token_ids)
        chat = bool(prepared.request.messages)
        # Some tokenizers call the parser's markers special.
        self._marker_ids = {vocabulary.added_ids.get(marker) for marker in MARKERS if chat}
        # SentencePiece drops the space that opens a text, but a completion continues one.
        self._opens_text = chat and vocabulary.drops_first_space
        self._utf8 = _Utf8Decoder("replace")
        self._held = ""  # Text that may be the start of a stop string.
        reasons = prepared.reply.thinking is not Thinking.NEVER
        # Finds where the answer starts. The caller's parser runs too late, when the text is read.
        self._parser = ReplyParser(prepared.reply) if self._stops and reasons else None
        self._unsorted: list[str] = []  # Text that may be reasoning or answer.

    def add(self, token_ids: Sequence[int]) -> tuple[str, int]:
        """The text that is now safe to send, and how many of the tokens belong to the output."""
        pieces = []
        for token in token_ids:
            pieces.append(self._release(self._decode(token)))
            if self.stopped:
                break
        return "".join(pieces), len(pieces)

    def finish(self) -> str:
        """What was held back in vain."""
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True), final=True)
        return text + self._held + "".join(self._unsorted)

    def _decode(self, token: int) -> str:
        silent = token in self._vocabulary.special_ids or token in self._stop_ids
        if silent and token not in self._marker_ids:
            return ""
        data = self._vocabulary.token_bytes(token)
        if self._opens_text:
            self._opens_text, data = False, data.removeprefix(b" ")
        return self._utf8.decode(data)

    def _release(self, piece: str, final: bool = False) -> str:
        self._unchecked -= 1
        if not self._stops:
            return piece
        reasoning, answer = self._split(piece, final)
        return reasoning + (answer if self._unchecked >= 0 else self._until_stop(answer))

    def _split(self, piece: str, final: bool) -> tuple[str, str]:
        """The text that `piece` shows to come before the answer, and to belong to it."""
        parser = self._parser
        if parser is None or parser.answering:
            return "", piece
        known = parser.before_answer
        parser.parse(piece, final, GenerateResponse())
        self._unsorted.append(piece)
        length = parser.before_answer - known
        if not length and not parser.answering:
            return "", ""
        text = "".join(self._unsorted)
        self._unsorted = [] if parser.answering else [text[length:]]
        return text[:length], text[length:] if parser.answering else ""

    def _until_stop(self, piece: str) -> str:
        text = self._held + piece
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = max(0, len(text) - MAX_STOP_CHARS)
        while not self._begins_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def _begins_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
