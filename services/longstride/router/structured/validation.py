"""Finds out whether llguidance accepts a grammar, under the limits that the target worker sets."""

import re
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

from longstride.router.structured.spec import TOO_COMPLEX

MATCHES_NOTHING = "no text can match it"
PARSER_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=5_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,
)
# What the caller is told in place of the errors that describe llguidance's internals.
_PLAIN_MESSAGES = {
    r"^NoExtension|Unsatisfiable schema": MATCHES_NOTHING,
    r"lookarounds not supported|look-around": "look-arounds and word boundaries are not supported",
    r"^(lexer error|parser error|panic)|fuel|too big|too large|Unable to determine": TOO_COMPLEX,
}


@cache
def byte_tokenizer() -> LLTokenizer:
    """Return a tokenizer of bytes, padded so that any id exists. A real one is slow to load."""
    vocabulary = {char: token_id for token_id, char in enumerate(["<eos>", *ByteLevel.alphabet()])}
    backend = Tokenizer(BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = ByteLevel(False), decoders.ByteLevel()
    return LLTokenizer(backend.to_str(), n_vocab=2**18, eos_token=0, slices=[])


@cache  # Schemas repeat their patterns. Only a fork fills this, and it ends with its grammar.
def grammar_problem(grammar: str, prefix: str = "", with_position: bool = False) -> str:
    """Return why `grammar` cannot be used, or an empty string if it can.

    The check consumes as much of `prefix` as the grammar allows, and computes the next mask.
    `with_position` keeps the line and column of the Lark source in the message.
    """
    matcher = LLMatcher(byte_tokenizer(), grammar, log_level=0, limits=PARSER_LIMITS)
    matcher.try_consume_tokens(byte_tokenizer().tokenize_str(prefix))
    matcher.compute_bitmask()
    # What follows these markers is the parser's state, or an excerpt of the Lark source.
    error = re.split(r"<non-verbose/>|\n *\d+ \| ", matcher.get_error())[0]
    unquoted = re.sub(r'"(\\.|[^"\\])*"', "", error)
    for pattern, message in _PLAIN_MESSAGES.items():
        if re.search(pattern, unquoted):
            return message
    if not with_position:
        error = re.sub(r"^at \S+ (failed to compile JSON schema: )?", "", error)
    return " ".join(error.split())
