"""How a 16-bit matrix is read where it lies, although its rows do not start on 16 bytes.

Rows 16 apart start equally far into a sector of L2, so each such phase of the rows is one TMA box of whole sectors,
one more than the tile has. Boxes that start mid-sector take half as long again. A thread of an A fragment realigns
its rows in registers. It takes 16 adjacent elements out of every 64, so the other operand has its K in the same order.
"""

from tl_mma.layouts.algebra import Index

PHASES = 16  # also the elements in a sector
BLOCK_K = 64
K_STEPS = (64, 128, 192)  # a box is at most 256 wide
RUN_K = 16  # of a block, in one thread
MAX_STRIDE = 2**26  # TMA's coordinates are 32-bit, and run along a row of each phase


def fragment_k(k: Index) -> Index:
    """The K at which a fragment holds the `k`th element of a row."""
    return k // BLOCK_K * BLOCK_K + k % RUN_K // 2 * 8 + k % BLOCK_K // RUN_K * 2 + k % 2
