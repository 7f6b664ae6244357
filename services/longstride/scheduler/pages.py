"""The KV page allocator and the prefix cache, which is its memory of what pages hold."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile


@dataclass(slots=True)
class PageTable:
    """The pages of one running request, in order of position."""

    pages: list[int] = field(default_factory=list)  # those that it still holds
    num_released: int = 0  # pages before those, which lie behind the sliding window
    num_published: int = 0  # leading pages, released ones included, that the prefix cache was given
    unsent_pages: list[int] = field(default_factory=list)  # not yet named in a plan


class PagePool:
    """Each page is free, used by one or more requests, or cached: unused but still findable."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._users = [0] * size
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def census(self) -> dict[str, int]:
        free, cached = len(self._free), len(self._cached)
        return {"free": free, "cached": cached, "used": self.size - free - cached}

    def available(self, keeping: Iterable[int] = ()) -> int:
        """How many pages `allocate` can give without evicting any of `keeping`."""
        return len(self._free) + len(self._cached) - sum(map(self._cached.__contains__, keeping))

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest published prefix of `keys`."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def unshared(self, pages: list[int]) -> int:
        """How many of a request's pages nobody else uses. Shared ones always come first."""
        return sum(1 for _ in takewhile(lambda page: self._users[page] == 1, reversed(pages)))

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
            self._users[page] += 1

    def allocate(self, count: int) -> list[int]:
        pages = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self.share(pages)
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Makes a full page findable. Nothing may write to it afterwards."""
        # The newer of two equal pages wins: an old one would be evicted before the pages that
        # follow the new one, and cut them off.
        if (twin := self._page_of.get(key)) is not None:
            del self._key_of[twin]
            if twin in self._cached:
                del self._cached[twin]
                self._free.append(twin)
        self._page_of[key] = page
        self._key_of[page] = key

    def release(self, pages: list[int]) -> None:
        # Backwards, so that eviction shortens a prefix from its end.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._key_of:
                self._cached[page] = None
            else:
                self._free.append(page)

    def flush(self) -> None:
        """Forgets what the unused pages hold."""
        while self._cached:
            self._free.append(self._evict())

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
