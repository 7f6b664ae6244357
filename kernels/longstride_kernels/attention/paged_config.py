"""Chooses the tiles and splits of `paged_attention` for a pass and a GPU."""

from typing import NamedTuple


class KernelConfig(NamedTuple):
    block_m: int  # queries in a tile: rows times the query heads of one KV head
    block_n: int  # keys in a block
    num_warps: int
    num_stages: int
    unmasked_loop: bool = True  # whether the blocks that need no mask get a loop of their own
    programs_per_sm: int = 2  # as many as its registers and shared memory hold at once
    max_splits: int = 32  # of one tile; less than PACK
    keys_per_split: int = 64  # a tile gets at most one split for this many keys


def _hopper_config_for_heads_of_256(max_query_len: int) -> KernelConfig:
    """Choose a tile that one entry can fill, since entries do not share tiles.

    A tile of 64 queries fills half the registers of 4 warps with its output alone. These models
    have as few as two KV heads, so one long context needs 64 splits to reach every SM.
    """
    if max_query_len == 1:
        return KernelConfig(16, 32, 4, 5, unmasked_loop=False, max_splits=64)
    if max_query_len <= 16:
        return KernelConfig(64, 32, 4, 7, programs_per_sm=1, max_splits=64)
    return KernelConfig(128, 32, 8, 5, programs_per_sm=1, max_splits=64)


def choose_config(
    num_tokens: int, max_query_len: int, block_d: int, itemsize: int, is_hopper: bool
) -> KernelConfig:
    if is_hopper and (block_d, itemsize) == (256, 2):
        return _hopper_config_for_heads_of_256(max_query_len)
    if block_d * itemsize > 512:  # Blocks of 32 keys would not fit sm89.
        return KernelConfig(32, 16, 4, 3)
    if block_d * itemsize > 256:
        return KernelConfig(32, 32, 4, 3)
    if not is_hopper:  # sm89 has 99 KB of shared memory.
        return KernelConfig(64, 64, 4, 3)
    if num_tokens > 1024:
        return KernelConfig(128, 128, 8, 5)
    if 64 < num_tokens <= 256:  # A wide tree is compute-bound once its context is long.
        return KernelConfig(64, 64, 4, 5)
    return KernelConfig(64, 32, 4, 5, unmasked_loop=False)
