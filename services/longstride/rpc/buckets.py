"""The batch sizes for which CUDA graphs are captured.

A batch is padded to the next size up and costs as much, so the scheduler needs these sizes too.
"""

# A hybrid model has graphs for rounds whose trees all have at most this many nodes.
NARROW_NODES = 16


def buckets(limit: int) -> list[int]:
    """Return ascending sizes that end at `limit`. From 256 on, padding adds at most a quarter."""
    sizes = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256]
    while sizes[-1] < limit:
        sizes.append(sizes[-1] + 2 ** (sizes[-1].bit_length() - 3))
    return [size for size in sizes if size < limit] + [limit]
