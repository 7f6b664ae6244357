"""The KV page allocator and the prefix cache, which finds a full page by a key of its contents."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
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

    def __init__(self, size: int, on_evict: Callable[[bytes], None]) -> None:
        """`on_evict` is given each key that can no longer be found."""
        self.size, self._on_evict = size, on_evict
        self._free = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._ref_counts = [0] * size
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    def count_by_state(self) -> dict[str, int]:
        """Return the number of pages in each state."""
        free, cached = len(self._free), len(self._cached)
        return {"free": free, "cached": cached, "used": self.size - free - cached}

    def num_available(self, keeping: Iterable[int] = ()) -> int:
        """Return how many pages `allocate` can give without evicting any of `keeping`."""
        return len(self._free) + len(self._cached) - sum(map(self._cached.__contains__, keeping))

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """Return the pages of the longest published prefix of `keys`."""
        pages = []
        for key in keys:
            if (page := self._page_by_key.get(key)) is None:
                break
            pages.append(page)
        return pages

    def num_unshared(self, pages: list[int]) -> int:
        """Return how many pages at the end of a request's list no other request uses."""
        return sum(1 for _ in takewhile(lambda page: self._ref_counts[page] == 1, reversed(pages)))

    def share(self, pages: list[int]) -> None:
        """Add a reference to each page, which keeps it from being evicted."""
        for page in pages:
            self._cached.pop(page, None)
            self._ref_counts[page] += 1

    def allocate(self, num_pages: int) -> list[int]:
        """Return new pages, evicting cached ones once the free ones are used up."""
        pages = [self._free.pop() if self._free else self._evict() for _ in range(num_pages)]
        self.share(pages)
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Make a full page findable. Nothing may write to it afterwards."""
        # The newer of two equal pages wins: an old one would be evicted before the pages that
        # follow the new one, and cut them off.
        if (duplicate := self._page_by_key.get(key)) is not None:
            del self._key_by_page[duplicate]
            if duplicate in self._cached:
                del self._cached[duplicate]
                self._free.append(duplicate)
        self._page_by_key[key] = page
        self._key_by_page[page] = key

    def release(self, pages: list[int]) -> None:
        """Drop a reference to each page. An unused page stays cached if it was published."""
        # This goes backwards, so that eviction shortens a prefix from its end.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page in self._key_by_page:
                self._cached[page] = None
            else:
                self._free.append(page)

    def flush(self) -> None:
        """Make every page unfindable. Those in use stay with their requests until released."""
        while self._cached:
            self._free.append(self._evict())
        for page in list(self._key_by_page):
            self._unpublish(page)

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        self._unpublish(page)
        return page

    def _unpublish(self, page: int) -> None:
        key = self._key_by_page.pop(page)
        del self._page_by_key[key]
        self._on_evict(key)
