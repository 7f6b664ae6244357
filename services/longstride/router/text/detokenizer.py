"""Turns an output's tokens into text as they arrive, up to the first stop string in its answer."""

import codecs
from array import array
from bisect import bisect_left
from collections.abc import Sequence

from longstride.router.formats.base import ReplyLayout
from longstride.router.formats.parser import ReplyParser
from longstride.router.formats.registry import all_markers
from longstride.router.limits import MAX_STOP_CHARS
from longstride.router.text.vocabulary import Vocabulary
from longstride.v1.inference_pb2 import GenerateRequest, GenerateResponse
from longstride.v1.job_pb2 import Job

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Decodes a token at a time, so that the text does not depend on how rounds cut the output."""

    def __init__(
        self, request: GenerateRequest, job: Job, layout: ReplyLayout, vocabulary: Vocabulary
    ) -> None:
        self.stop_string = ""  # The one that has ended the output.
        self._vocabulary = vocabulary
        self._stop_strings = sorted(stop for stop in request.stop if stop)
        self._min_tokens_left = job.min_tokens  # No stop string counts within these.
        self._keeps_stop = request.include_stop_str_in_output
        self._hidden_stop_ids = frozenset(() if self._keeps_stop else job.stop_token_ids)
        skips_special = request.skip_special_tokens or not request.HasField("skip_special_tokens")
        self._hidden_special_ids = vocabulary.special_ids if skips_special else frozenset()
        is_chat = bool(request.messages)
        # Special tokens are dropped, except for those that the reply's parser must see.
        markers = all_markers() if is_chat else ()
        self._marker_ids = {vocabulary.added_ids.get(marker) for marker in markers}
        # SentencePiece drops the space that opens a text, but a completion continues its prompt.
        opens_text = is_chat and not request.continue_final_message
        self._drops_next_space = opens_text and vocabulary.drops_first_space
        self._token_starts = array("q", [0])  # Where each token, and the next, starts in the text.
        self._utf8 = _Utf8Decoder("replace")
        self._partial_stop = ""  # Text that is held back because a stop string may start with it.
        # This finds where the answer starts. The output's own parser runs too late for that,
        # when the caller reads the text.
        self._parser = ReplyParser(layout) if self._stop_strings and layout.reasoning else None
        self._undecided: list[str] = []  # Text that may turn out to be reasoning or answer.

    def add(self, token_ids: Sequence[int]) -> tuple[str, int]:
        """Return the text that is now safe to send, and how many tokens belong to the output."""
        pieces = []
        for token_id in token_ids:
            piece = self._decode(token_id)
            self._token_starts.append(self._token_starts[-1] + len(piece))
            pieces.append(self._apply_stop_strings(piece))
            if self.stop_string:
                break
        return "".join(pieces), len(pieces)

    def finish(self) -> str:
        """Return the text that is still held back when the output ends."""
        if self.stop_string:
            return ""
        text = self._apply_stop_strings(self._utf8.decode(b"", final=True), final=True)
        return text + self._partial_stop + "".join(self._undecided)

    def count_tokens(self, num_chars: int) -> int:
        """Return how many tokens start within the text's first `num_chars` characters."""
        return bisect_left(self._token_starts, num_chars, hi=len(self._token_starts) - 1)

    def _decode(self, token_id: int) -> str:
        is_hidden = token_id in self._hidden_special_ids or token_id in self._hidden_stop_ids
        if is_hidden and token_id not in self._marker_ids:
            return ""
        data = self._vocabulary.token_bytes(token_id)
        if self._drops_next_space:
            self._drops_next_space, data = False, data.removeprefix(b" ")
        return self._utf8.decode(data)

    def _apply_stop_strings(self, piece: str, final: bool = False) -> str:
        """Take one token's text, and return the text that is known to precede any stop string."""
        self._min_tokens_left -= 1
        if not self._stop_strings:
            return piece
        reasoning, answer = self._split_at_answer(piece, final)
        return reasoning + (answer if self._min_tokens_left >= 0 else self._cut_at_stop(answer))

    def _split_at_answer(self, piece: str, final: bool) -> tuple[str, str]:
        """Return the text that is now known to precede the answer, and to belong to it."""
        parser = self._parser
        if parser is None or parser.answer_started:
            return "", piece
        known = parser.chars_before_answer
        parser.parse(piece, final, GenerateResponse())
        self._undecided.append(piece)
        length, answer_started = parser.chars_before_answer - known, parser.answer_started
        if not length and not answer_started:
            return "", ""
        text = "".join(self._undecided)
        self._undecided = [] if answer_started else [text[length:]]
        return text[:length], text[length:] if answer_started else ""

    def _cut_at_stop(self, piece: str) -> str:
        text = self._partial_stop + piece
        if found := [(text.index(stop), stop) for stop in self._stop_strings if stop in text]:
            (start, self.stop_string), self._partial_stop = min(found), ""
            return text[:start] + (self.stop_string if self._keeps_stop else "")
        num_safe = max(0, len(text) - MAX_STOP_CHARS)
        while not self._is_stop_prefix(text[num_safe:]):
            num_safe += 1
        self._partial_stop = text[num_safe:]
        return text[:num_safe]

    def _is_stop_prefix(self, text: str) -> bool:
        index = bisect_left(self._stop_strings, text)
        return index < len(self._stop_strings) and self._stop_strings[index].startswith(text)
