"""How a 16-bit matrix is read where it lies, although its rows do not start on 16 bytes.

Rows 8 apart have the same misalignment, or shift, so each such phase of the rows is one TMA box, a vector wider than
the tile. A thread of an A fragment holds rows of one phase, and realigns them in its registers. It takes 16 adjacent
elements out of every 64, so the other operand has its K in the same order.
"""

from tl_mma.layouts.algebra import Index

PHASES = 8  # also the elements in 16 bytes
BLOCK_K = 64
K_STEPS = (64, 128, 192)  # a box is at most 256 wide
RUN_K = 16  # of a block, in one thread
MAX_STRIDE = 2**27  # TMA's coordinates are 32-bit, and run along 8 rows


def fragment_k(k: Index) -> Index:
    """The K at which a fragment holds the `k`th element of a row."""
    return k // BLOCK_K * BLOCK_K + k % RUN_K // 2 * 8 + k % BLOCK_K // RUN_K * 2 + k % 2
