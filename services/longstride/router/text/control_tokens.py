"""Tokenizes a conversation so that only its template, and never its caller, writes special tokens.

The template's own special tokens carry a mark through rendering. Any other that the rendered text
holds came from the caller, however the template cut or joined the caller's strings, and stays text.
"""

import re
import secrets
from collections.abc import Iterable

from tokenizers import AddedToken, Tokenizer

from longstride.router.text.vocabulary import Vocabulary, check_num_tokens, tokenize

# Half a surrogate pair, which neither a protobuf string nor parsed JSON can hold.
MARK = "\ud800"


class TokenMarker:
    """A function that puts MARK before each of `tokens` in a text."""

    def __init__(self, tokens: Iterable[str]) -> None:
        longest_first = sorted(tokens, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def __call__(self, text: str) -> str:
        return self.pattern.sub(MARK + r"\g<0>", text)


def remove_marks(text: str) -> str:
    return text.replace(MARK, "")


class ControlTokens:
    """Marks a tokenizer's special tokens in text, and gives only the marked ones their ids."""

    def __init__(self, backend: Tokenizer) -> None:
        added = backend.get_added_tokens_decoder()
        self.ids = {token.content: token_id for token_id, token in added.items() if token.special}
        self.mark = TokenMarker(self.ids)
        self._marked_token = re.compile(f"{MARK}({self.mark.pattern.pattern})")
        # The same tokenizer, sharing its model, but with a secret name for each special token.
        # A prompt is encoded whole, since SentencePiece treats the start of a text specially.
        self._renamed = Tokenizer(backend.model)
        self._renamed.normalizer = backend.normalizer
        self._renamed.pre_tokenizer = backend.pre_tokenizer
        secret = secrets.token_hex(12)
        self._secret_names = {
            token_id: f"<{secret}{token_id}>" if token.special else token.content
            for token_id, token in added.items()
        }
        self._renamed.add_tokens(
            [_rename(added[token_id], name) for token_id, name in self._secret_names.items()]
        )
        self._real_ids = {
            self._renamed.token_to_id(name): token_id
            for token_id, name in self._secret_names.items()
        }
        # The base vocabulary may hold a special token too, and its merges reach it from plain text.
        self._in_base_vocabulary = {
            token_id: token
            for token, token_id in self.ids.items()
            if backend.model.token_to_id(token) == token_id
            and token != getattr(backend.model, "unk_token", None)
        }
        sample = backend.encode("a", add_special_tokens=True)
        in_text = [index for index, added in enumerate(sample.special_tokens_mask) if not added]
        self._before_text = sample.ids[: min(in_text, default=len(sample))]
        self._after_text = sample.ids[max(in_text, default=len(sample)) + 1 :]

    def add_special_tokens(self, ids: list[int]) -> list[int]:
        """Add the tokens that the tokenizer puts around any text, such as BOS."""
        return [*self._before_text, *ids, *self._after_text]

    def find_unmarked(self, marked: str) -> set[str]:
        """Return the special tokens that the text holds without a mark."""
        return set(self.mark.pattern.findall(self._marked_token.sub(MARK, marked)))

    def encode(self, marked: str, vocabulary: Vocabulary, max_model_len: int) -> list[int]:
        """Return the tokenizer's ids, except that an unmarked special token is encoded as text."""
        ids = vocabulary.encode("prompt", remove_marks(marked), max_model_len)
        found = list(filter(vocabulary.special_ids.__contains__, ids))
        if found == [self.ids[token] for token in self._marked_token.findall(marked)]:
            return ids
        text = self._insert_secret_names(marked, vocabulary)
        check_num_tokens(self._renamed, "prompt", text, max_model_len)
        ids = []
        for token_id in tokenize(self._renamed, text):
            if token := self._in_base_vocabulary.get(token_id):
                ids += (piece.id for char in token for piece in self._renamed.model.tokenize(char))
            else:
                ids.append(self._real_ids.get(token_id, token_id))
        return ids

    def _insert_secret_names(self, marked: str, vocabulary: Vocabulary) -> str:
        """Put its secret name in place of each marked token that the tokenizer reads as one."""
        first, *parts = marked.split(MARK)
        text = remove_marks(marked)
        (encoding,) = vocabulary.backend.encode_batch([text], add_special_tokens=False)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        pieces, position = [first], len(first)
        token_id, (start, end) = -1, (0, 0)  # The token that holds the character at `position`.
        for part in parts:
            while part and end <= position:
                token_id, (start, end) = next(spans, (-1, (position, position + 1)))
            token = self.mark.pattern.match(part)
            if token and self.ids[token[0]] == token_id and start <= position:
                pieces.append(self._secret_names[token_id] + part[token.end() :])
            else:
                pieces.append(part)
            position += len(part)
        return "".join(pieces)


def _rename(token: AddedToken, name: str) -> AddedToken:
    flags = ("single_word", "lstrip", "rstrip", "normalized")
    return AddedToken(name, **{flag: getattr(token, flag) for flag in flags})
