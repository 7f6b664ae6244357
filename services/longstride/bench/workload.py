"""Chooses the prompts of a benchmark and runs them at each concurrency."""

import logging
import random
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from longstride.bench.report import summarise
from longstride.bench.timing import Send, Timing, run_users
from longstride.prompts.reading import ChatPrompt, ask
from longstride.rpc.messages import Prompt

log = logging.getLogger(__name__)

REQUESTS_PER_USER = 4
WARM_UP_TOKENS = 32
# Not one of the timed prompts, which would then come from the prefix cache.
WARM_UP_PROMPT = ask("Count from one to fifty in words, then count from one to fifty again.")


@dataclass(frozen=True)
class Workload:
    chats: list[ChatPrompt]  # Empty for random token ids.
    input_tokens: int | None
    vocab_size: int
    requests: int | None
    warm_up: int
    options: dict[str, Any]

    async def run(
        self, sender: AbstractAsyncContextManager[Send], concurrencies: list[int]
    ) -> list[dict[str, Any]]:
        async with sender as send:
            return [await self._measure(send, users) for users in concurrencies]

    async def _measure(self, send: Send, users: int) -> dict[str, Any]:
        count = self.requests or max(len(self.chats), REQUESTS_PER_USER * users)
        log.info("timing %d requests at concurrency %d", count, users)
        length = max(WARM_UP_TOKENS, self.options.get("min_tokens", 0))
        short = self.options | {"max_tokens": min(self.options["max_tokens"], length)}
        await run_users(send, self._prompts([WARM_UP_PROMPT], self.warm_up * users), short, users)

        # Shuffled, so that a file sorted by category gives every batch the same mix.
        chats = random.Random(0).sample(self.chats, len(self.chats))
        timings = await run_users(send, self._prompts(chats, count), self.options, users)
        categories: dict[str | None, list[Timing]] = {chat.category: [] for chat in self.chats}
        for chat, timing in zip(cycle(chats), timings):
            categories[chat.category].append(timing)
        seconds = max(t.last_chunk for t in timings) - min(t.sent for t in timings)
        return {
            "concurrency": min(users, count),
            "total_tokens_per_s": sum(timing.tokens for timing in timings) / seconds,
            **summarise(timings),
            "categories": {
                name: summarise(group) for name, group in categories.items() if name and group
            },
        }

    def _prompts(self, chats: list[ChatPrompt], count: int) -> Sequence[Prompt | ChatPrompt]:
        if self.input_tokens:  # New each time, so that none is in the prefix cache.
            return [
                random.choices(range(self.vocab_size), k=self.input_tokens) for _ in range(count)
            ]
        return list(islice(cycle(chats), count))
