"""The sizes for which a GPU has graphs. A round costs as much as the next size up."""


def buckets(limit: int) -> list[int]:
    """Ascending sizes up to `limit`. From 256 on, padding adds at most a quarter."""
    sizes = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256]
    while sizes[-1] < limit:
        sizes.append(sizes[-1] + 2 ** (sizes[-1].bit_length() - 3))
    return [size for size in sizes if size < limit] + [limit]
