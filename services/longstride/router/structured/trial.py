"""Tries a grammar out, as the target worker will compile it."""

import re
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

from longstride.router.structured.spec import TOO_COMPLEX

MATCHES_NOTHING = "no text can match it"
LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=5_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)
# llguidance's errors that speak of its own workings.
_PLAIN_WORDS = {
    r"^NoExtension|Unsatisfiable schema": MATCHES_NOTHING,
    r"lookarounds not supported|look-around": "look-arounds and word boundaries are not supported",
    r"^(lexer error|parser error|panic)|fuel|too big|too large|Unable to determine": TOO_COMPLEX,
}


@cache
def byte_tokenizer() -> LLTokenizer:
    """Single bytes, padded so that any token id exists: a real vocabulary takes long to load."""
    vocabulary = {char: id for id, char in enumerate(["<eos>", *ByteLevel.alphabet()])}
    backend = Tokenizer(BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = ByteLevel(False), decoders.ByteLevel()
    return LLTokenizer(backend.to_str(), n_vocab=2**18, eos_token=0, slices=[])


@cache  # Schemas repeat their patterns. Only a fork fills this, and it ends with its grammar.
def grammar_problem(grammar: str, opening: str = "", with_position: bool = False) -> str:
    """Why `grammar` cannot be used, or nothing.

    It is followed as far into `opening` as it allows. A position is a line and column of the Lark.
    """
    matcher = LLMatcher(byte_tokenizer(), grammar, log_level=0, limits=LIMITS)
    matcher.try_consume_tokens(byte_tokenizer().tokenize_str(opening))
    matcher.compute_bitmask()
    # What follows these markers is the parser's state, or an excerpt of the Lark source.
    error = re.split(r"<non-verbose/>|\n *\d+ \| ", matcher.get_error())[0]
    unquoted = re.sub(r'"(\\.|[^"\\])*"', "", error)
    for pattern, words in _PLAIN_WORDS.items():
        if re.search(pattern, unquoted):
            return words
    if not with_position:
        error = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", error)
    return " ".join(error.split())
