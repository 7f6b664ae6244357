"""The batch sizes for which CUDA graphs are captured.

A batch is padded to the next size up and costs as much, so the scheduler needs these sizes too.
"""


def buckets(limit: int) -> list[int]:
    """Return ascending sizes that end at `limit`.

    Padding adds at most a quarter from 256 on, and an eighth from 1,024 on.
    """
    sizes = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256]
    while sizes[-1] < limit:
        power_of_two = 2 ** (sizes[-1].bit_length() - 1)
        sizes.append(sizes[-1] + power_of_two // (4 if power_of_two < 1024 else 8))
    return [size for size in sizes if size < limit] + [limit]
