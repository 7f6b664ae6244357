"""Compiles grammars with llguidance, and tracks one request's grammar through its output and trees.

Any step here can take seconds, so none of it runs on the thread that enqueues rounds.
`mask_pool.py` decides where and when it runs.
"""

import enum
import functools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from longstride.tokenizer import tokenizer_json
from longstride.v1.job_pb2 import Job

# A token bitmask: one bit for each token, lowest first, in whole 32-bit words. A set bit allows its
# token, and None allows every token.
Mask = bytes | None
ConsumeToken = Callable[[LLMatcher, int], object]  # advances a matcher by one token


class GrammarError(ValueError):
    """A grammar cannot be compiled, or has reached a state that no token can follow."""


class GrammarCompiler:
    """Compiles grammars for one model's vocabulary, and caches the most recent ones."""

    def __init__(self, folder: Path, vocab_size: int, eos_token_id: object) -> None:
        """Build the vocabulary's trie. That takes up to a second, so it is done at start-up.

        `eos_token_id` comes unchecked from config.json. Invalid ids are ignored here, because the
        router refuses any that it would use.
        """
        self.vocab_size, self.tokenizer, self._tokenizer_error = vocab_size, None, ""
        given = eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]
        valid_eos = [token for token in given if isinstance(token, int) and 0 <= token < vocab_size]
        try:
            text = tokenizer_json(folder)
            # Fine-tuning tools add tokens without giving them rows in the embedding.
            tokenizer_size = 1 + max(Tokenizer.from_str(text).get_vocab().values())
            self.tokenizer = LLTokenizer(
                text, n_vocab=max(vocab_size, tokenizer_size), eos_token=valid_eos or None
            )
        except Exception as error:  # Such a model still serves requests without a grammar.
            self._tokenizer_error = str(error).replace(str(folder), "the model")
        self.empty_mask = self.make_mask([])
        self.eos_tokens = self.tokenizer.eos_tokens if self.tokenizer else []
        # This allows just the tokens that have rows in the embedding, if the tokenizer has more.
        has_extra_tokens = self.tokenizer and self.tokenizer.vocab_size > vocab_size
        self.vocab_mask: Mask = self.make_mask(range(vocab_size)) if has_extra_tokens else None
        self._any_text = Grammar(self, "start: /(?s:.*)/")
        # The cache salt is part of the key. Otherwise the time to the first token would reveal
        # which schemas another API key has used.
        self.get_grammar = functools.lru_cache(256)(lambda cache_salt, text: Grammar(self, text))

    def make_mask(self, tokens: Sequence[int]) -> bytes:
        """Return the mask that allows `tokens`, leaving out any beyond the model's vocabulary."""
        ids, bits = np.array(tokens, int), np.zeros(-(-self.vocab_size // 32) * 32, bool)
        bits[ids[ids < self.vocab_size]] = True
        return np.packbits(bits, bitorder="little").tobytes()

    def compile(self, grammar: str) -> LLMatcher:
        """Return a matcher at the start of `grammar`, bypassing the cache."""
        if self.tokenizer is None:
            raise GrammarError(
                f"grammars cannot use this model's tokenizer.json: {self._tokenizer_error}"
            )
        # llguidance's defaults refuse many optional properties, large enums and counted repeats.
        limits = LLParserLimits(
            max_items_in_row=20_000,
            initial_lexer_fuel=5_000_000,
            step_lexer_fuel=5_000_000,
            verbose_errors=False,
        )
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0][:500]
            raise GrammarError(f"the grammar cannot be compiled: {cause}")
        matcher.compute_bitmask()  # The first mask builds most of the lexer.
        return matcher

    def make_gil_free_consumer(self) -> ConsumeToken:
        """Return a function that advances a matcher without holding the GIL.

        llguidance releases the GIL only when it advances several matchers at once, so each token
        also goes to a dummy matcher that accepts any text.
        """
        executor_and_dummy = functools.cache(lambda: (LLExecutor(1), self._any_text.new_matcher()))

        def consume(matcher: LLMatcher, token: int) -> None:
            executor, dummy = executor_and_dummy()
            executor.consume_token_par([(matcher, token), (dummy, token)])

        return consume


class Grammar:
    """A grammar that is compiled once, by the first thread that asks it for a matcher."""

    def __init__(self, compiler: GrammarCompiler, text: str) -> None:
        self._compile = functools.cache(functools.partial(compiler.compile, text))
        self._lock = threading.Lock()

    def new_matcher(self) -> LLMatcher:
        with self._lock:
            return self._compile().deep_copy()


def mask_allows(mask: Mask, token: int) -> bool:
    return mask is None or bool(mask[token // 8] >> token % 8 & 1)


def _combine_masks(operation: np.ufunc, first: bytes, second: bytes) -> bytes:
    return operation(np.frombuffer(first, np.uint32), np.frombuffer(second, np.uint32)).tobytes()


class _Phase(enum.Enum):
    BEFORE_START = enum.auto()  # Output is unconstrained until the job's start token appears.
    ACTIVE = enum.auto()
    ENDED = enum.auto()  # A stop token has ended the grammar, and only stop tokens can follow.


class GrammarState:
    """How far one request has got in its grammar, and which tokens may come next.

    The round's thread calls `append_output` and reads the attributes. Other calls need `lock`.
    """

    _matcher: LLMatcher  # exists once `_has_matcher` is set
    _has_matcher: bool
    _phase: _Phase
    _num_read: int  # output tokens that have been processed
    _num_consumed: int  # tokens given to the matcher, which gets only those of the active phase

    def __init__(self, compiler: GrammarCompiler, job: Job) -> None:
        self.lock = threading.Lock()
        # False while there is a grammar to compile or earlier output to replay, which may be slow.
        self.is_initialized = False
        # The mask of the next token, which is chosen at the tree's root. See `has_root_mask`.
        self.root_mask: Mask = None
        self.root_mask_seconds = 0.0  # the CPU time that computing it took
        self.error = ""  # set if `root_mask` allows nothing, to say why
        self._root_mask_position = -1  # the position of the token that `root_mask` is for
        self._grammar = compiler.get_grammar(job.cache_salt, job.grammar)
        self._prompt_len = len(job.prompt)
        self._output: list[int] = []
        has_start_token = job.HasField("grammar_start_token")
        self._start_token = job.grammar_start_token if has_start_token else None
        self._empty_mask, self._vocab_mask = compiler.empty_mask, compiler.vocab_mask
        self._stop_mask = compiler.make_mask([*job.stop_token_ids, *compiler.eos_tokens])
        self._reset_matcher()

    @property
    def num_tokens(self) -> int:
        """The length of the prompt and the output together."""
        return self._prompt_len + len(self._output)

    @property
    def has_root_mask(self) -> bool:
        """Whether `root_mask` is up to date with the output."""
        return self._root_mask_position == self.num_tokens

    def append_output(self, tokens: Iterable[int]) -> None:
        """Record emitted tokens. The matcher sees them only in `compute_root_mask`."""
        self._output += tokens

    def compute_root_mask(self, consume: ConsumeToken, deadline: float) -> None:
        """Advance the matcher over the new output, and compute `root_mask`.

        If `time.monotonic()` passes `deadline` first, this returns early and a later call resumes.
        """
        try:
            if not self._has_matcher:
                self._matcher, self._has_matcher = self._grammar.new_matcher(), True
            while self._num_read < len(self._output):
                self._phase = self._advance(self._phase, self._output[self._num_read], consume)
                self._num_read += 1
                if self._num_read < len(self._output) and time.monotonic() > deadline:
                    return
            start = time.thread_time()
            self.root_mask = self._compute_mask(self._phase)
            self.root_mask_seconds = time.thread_time() - start
            self._root_mask_position, self.is_initialized = self._prompt_len + self._num_read, True
        except GrammarError as error:
            self.root_mask, self.error = self._empty_mask, str(error)
            self._root_mask_position = self.num_tokens

    def compute_draft_masks(
        self, tokens: list[int], parents: list[int], masks: dict[int, Mask], deadline: float
    ) -> None:
        """Add to `masks`, by node, the mask that follows each draft node that the grammar allows.

        `tokens` and `parents` have an item for each node, root first. The search is depth first,
        and stops when `time.thread_time()` passes `deadline`. It leaves the matcher at the root.
        """
        children: list[list[int]] = [[] for _ in tokens]
        for node in range(1, len(tokens)):
            children[parents[node]].append(node)

        def descend(node: int, phase: _Phase, mask: Mask) -> None:
            for child in children[node]:
                if mask_allows(mask, tokens[child]) and time.thread_time() < deadline:
                    num_consumed = self._num_consumed
                    child_phase = self._advance(phase, tokens[child], LLMatcher.consume_token)
                    masks[child] = self._compute_mask(child_phase)
                    descend(child, child_phase, masks[child])
                    if self._num_consumed > num_consumed and not self._matcher.rollback(1):
                        raise GrammarError
                    self._num_consumed = num_consumed

        try:
            descend(0, self._phase, self.root_mask)
        except GrammarError:  # Only a draft ran into a dead end, so the request must not fail.
            self._reset_matcher()

    def _reset_matcher(self) -> None:
        """Discard the matcher. `root_mask` stays valid, and the next one replays all the output."""
        self.is_initialized = self._has_matcher = False
        self._num_read = self._num_consumed = 0
        self._phase = _Phase.ACTIVE if self._start_token is None else _Phase.BEFORE_START

    def _compute_mask(self, phase: _Phase) -> Mask:
        """Return the mask of the tokens that may follow the matcher's current state."""
        if phase is not _Phase.ACTIVE:
            return self._stop_mask if phase is _Phase.ENDED else None
        mask = self._matcher.compute_bitmask()[: len(self._empty_mask)]
        if self._matcher.is_accepting():
            mask = _combine_masks(np.bitwise_or, mask, self._stop_mask)
        if self._vocab_mask:
            mask = _combine_masks(np.bitwise_and, mask, self._vocab_mask)
        if self._matcher.is_error() or mask == self._empty_mask:
            raise GrammarError(
                f"the grammar reaches a dead end after {self._num_read} tokens "
                "of output: nothing can follow them, or the grammar is too complex at that point"
            )
        # Inside a string every node of a tree has the same mask, so they share one object.
        return self.root_mask if mask == self.root_mask else mask

    def _advance(self, phase: _Phase, token: int, consume: ConsumeToken) -> _Phase:
        """Give `token` to the matcher if the grammar is active, and return the phase after it."""
        if phase is _Phase.BEFORE_START:
            return _Phase.ACTIVE if token == self._start_token else phase
        if phase is _Phase.ENDED or (
            mask_allows(self._stop_mask, token) and self._matcher.is_accepting()
        ):
            return _Phase.ENDED
        self._num_consumed += 1
        consume(self._matcher, token)
        return phase
