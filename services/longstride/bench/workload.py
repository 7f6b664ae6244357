"""Chooses the prompts of a benchmark and runs them at each concurrency."""

import logging
import random
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from longstride.bench.report import summarize
from longstride.bench.timing import Send, Timing, run_users
from longstride.prompts.reading import ChatPrompt, user_prompt
from longstride.rpc.messages import Prompt

log = logging.getLogger(__name__)

REQUESTS_PER_USER = 4
WARM_UP_TOKENS = 32
# Warming up with a timed prompt would put that prompt in the prefix cache.
WARM_UP_PROMPT = user_prompt(
    "Count from one to fifty in words, then count from one to fifty again."
)


@dataclass(frozen=True)
class Workload:
    """The requests of a benchmark: either chat prompts, or random token ids."""

    chats: list[ChatPrompt]  # Empty for random token ids.
    input_tokens: int | None  # The length of each random prompt.
    vocab_size: int
    num_requests: int | None  # None: every prompt, and at least REQUESTS_PER_USER for each user.
    warm_ups_per_user: int
    options: dict[str, Any]

    async def run(
        self, sender: AbstractAsyncContextManager[Send], concurrencies: list[int]
    ) -> list[dict[str, Any]]:
        """Return one result for each concurrency."""
        async with sender as send:
            return [await self._measure(send, num_users) for num_users in concurrencies]

    async def _measure(self, send: Send, num_users: int) -> dict[str, Any]:
        num_requests = self.num_requests or max(len(self.chats), REQUESTS_PER_USER * num_users)
        log.info("timing %d requests at concurrency %d", num_requests, num_users)
        length = max(WARM_UP_TOKENS, self.options.get("min_tokens", 0))
        warm_up_options = self.options | {"max_tokens": min(self.options["max_tokens"], length)}
        warm_up_prompts = self._prompts([WARM_UP_PROMPT], self.warm_ups_per_user * num_users)
        await run_users(send, warm_up_prompts, warm_up_options, num_users)

        # Shuffled, so that a file sorted by category gives every batch the same mix.
        chats = random.Random(0).sample(self.chats, len(self.chats))
        timings = await run_users(send, self._prompts(chats, num_requests), self.options, num_users)
        categories: dict[str | None, list[Timing]] = {chat.category: [] for chat in self.chats}
        for chat, timing in zip(cycle(chats), timings):
            categories[chat.category].append(timing)
        seconds = max(t.last_chunk_at for t in timings) - min(t.sent_at for t in timings)
        return {
            "concurrency": min(num_users, num_requests),
            "total_tokens_per_s": sum(timing.completion_tokens for timing in timings) / seconds,
            **summarize(timings),
            "categories": {
                name: summarize(group) for name, group in categories.items() if name and group
            },
        }

    def _prompts(self, chats: list[ChatPrompt], num_requests: int) -> Sequence[Prompt | ChatPrompt]:
        if self.input_tokens:  # Drawn anew each time, so that none is in the prefix cache.
            return [
                random.choices(range(self.vocab_size), k=self.input_tokens)
                for _ in range(num_requests)
            ]
        return list(islice(cycle(chats), num_requests))
