"""Tokenises a conversation so that only its template, and never its caller, writes special tokens.

The template's own special tokens carry a mark through rendering. Any other that the rendered text
holds came from the caller, however the template cut or joined the caller's strings, and stays text.
"""

import re
import secrets
from collections.abc import Iterable

from tokenizers import AddedToken, Tokenizer

from longstride.router.text.vocabulary import Vocabulary, check_tokens, tokenize

# Half a surrogate pair, which neither a protobuf string nor parsed JSON can hold.
MARK = "\ud800"


class Marker:
    """Puts the mark before each of `tokens` in a text."""

    def __init__(self, tokens: Iterable[str]) -> None:
        longest_first = sorted(tokens, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def __call__(self, text: str) -> str:
        return self.pattern.sub(MARK + r"\g<0>", text)


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


class ControlTokens:
    def __init__(self, backend: Tokenizer) -> None:
        added = backend.get_added_tokens_decoder()
        self.ids = {token.content: id for id, token in added.items() if token.special}
        self.mark = Marker(self.ids)
        self._marked = re.compile(f"{MARK}({self.mark.pattern.pattern})")
        # The same tokenizer, sharing its model, but with a secret name for each special token.
        # One text goes through it whole, since SentencePiece treats the start of a text specially.
        self._renamed = Tokenizer(backend.model)
        self._renamed.normalizer = backend.normalizer
        self._renamed.pre_tokenizer = backend.pre_tokenizer
        secret = secrets.token_hex(12)
        self._names = {
            id: f"<{secret}{id}>" if token.special else token.content for id, token in added.items()
        }
        self._renamed.add_tokens([_renamed(added[id], name) for id, name in self._names.items()])
        self._real_ids = {self._renamed.token_to_id(name): id for id, name in self._names.items()}
        # A model's own vocabulary may hold a special token too, and reach it from plain text.
        self._reachable = {
            id: token
            for token, id in self.ids.items()
            if backend.model.token_to_id(token) == id
            and token != getattr(backend.model, "unk_token", None)
        }

    def without_mark(self, marked: str) -> set[str]:
        return set(self.mark.pattern.findall(self._marked.sub(MARK, marked)))

    def encode(self, marked: str, vocabulary: Vocabulary, context: int) -> list[int]:
        """The ids that the tokenizer gives, unless those have a special token without a mark."""
        ids = vocabulary.encode("prompt", unmarked(marked), context)
        found = list(filter(vocabulary.special_ids.__contains__, ids))
        if found == [self.ids[token] for token in self._marked.findall(marked)]:
            return ids
        text = self._with_names(marked, vocabulary)
        check_tokens(self._renamed, "prompt", text, context)
        ids = []
        for id in tokenize(self._renamed, text):
            if token := self._reachable.get(id):
                ids += (piece.id for char in token for piece in self._renamed.model.tokenize(char))
            else:
                ids.append(self._real_ids.get(id, id))
        return ids

    def _with_names(self, marked: str, vocabulary: Vocabulary) -> str:
        """The text, with the secret name for each marked token that the tokenizer takes as one."""
        first, *parts = marked.split(MARK)
        encoding = vocabulary.backend.encode_batch([unmarked(marked)], add_special_tokens=False)[0]
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        pieces, position = [first], len(first)
        id, (start, end) = -1, (0, 0)  # The token that holds the character at `position`.
        for part in parts:
            while part and end <= position:
                id, (start, end) = next(spans, (-1, (position, position + 1)))
            token = self.mark.pattern.match(part)
            taken = token and self.ids[token[0]] == id and start <= position
            pieces.append(self._names[id] + part[token.end() :] if token and taken else part)
            position += len(part)
        return "".join(pieces)


def _renamed(token: AddedToken, name: str) -> AddedToken:
    flags = ("single_word", "lstrip", "rstrip", "normalized")
    return AddedToken(name, **{flag: getattr(token, flag) for flag in flags})
