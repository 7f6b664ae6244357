"""Tokenizing a prompt takes bounded work, however long the text is."""

import random

import pytest

from longstride.router.errors import ApiError
from longstride.router.text import vocabulary as vocabulary_module
from tests.router.text.chat_models import MAX_MODEL_LEN, TOO_LONG, vocabulary


@pytest.fixture
def tokenized_lengths(monkeypatch):
    """The lengths of the texts that reach the tokenizer."""
    lengths, tokenize = [], vocabulary_module.tokenize

    def counted(backend, text, *options):
        lengths.append(len(text))
        return tokenize(backend, text, *options)

    monkeypatch.setattr(vocabulary_module, "tokenize", counted)
    monkeypatch.setattr(vocabulary_module, "random", random.Random(0))
    return lengths


@pytest.mark.parametrize("unit", ["hello world ", "🏔", "a"])
@pytest.mark.parametrize("length", [1_500_000, 3_000_000, 15_000_000])
def test_a_long_text_is_refused_with_little_of_it_tokenized(tokenized_lengths, unit, length):
    with pytest.raises(ApiError, match=TOO_LONG):
        vocabulary("smollm3").encode("prompt", unit * (length // len(unit)), MAX_MODEL_LEN)
    assert (
        sum(tokenized_lengths) < 10 * MAX_MODEL_LEN
        and max(tokenized_lengths, default=0) < MAX_MODEL_LEN
    )


@pytest.mark.parametrize("text", ["hello world " * 20_000, " " * 500_000], ids=["words", "spaces"])
def test_a_text_that_just_fits_keeps_its_ids(text):
    vocab = vocabulary("smollm3")
    ids = vocab.backend.encode(text).ids
    assert vocab.encode("prompt", text, len(ids)) == ids


def test_a_long_text_that_fits_is_tokenized_once(tokenized_lengths):
    vocabulary("smollm3").encode("prompt", text := "hello world " * 15_000, MAX_MODEL_LEN)
    assert sum(tokenized_lengths) < 1.05 * len(text)
