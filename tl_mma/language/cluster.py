"""Where a block sits in its cluster."""

import math
from collections.abc import Sequence

import tilelang.language as T

from tl_mma.lowering.emitter import Expr


def cluster_position(axis: int) -> Expr:
    """This block's place along one axis of its cluster."""
    extent = T.get_cluster_dims()[axis]
    return T.get_block_binding(axis) % extent if extent > 1 else 0


def peer_rank(axes: Sequence[int], peer: Expr) -> Expr:
    """The rank of the `peer`th of the blocks that differ from this one only along `axes`."""
    cluster = T.get_cluster_dims()
    rank: Expr = 0
    for axis, extent in enumerate(cluster):
        place = peer % extent if axis in axes else cluster_position(axis)
        peer = peer // extent if axis in axes else peer
        rank += place * math.prod(cluster[:axis])
    return rank


def multicast_mask(axes: Sequence[int], ctas: int = 1) -> list[Expr]:
    """The operand that names those blocks, or with `ctas=2` the pairs that they lead. A block alone needs none."""
    peers = math.prod(T.get_cluster_dims()[axis] for axis in axes)
    return [sum((2**ctas - 1) << peer_rank(axes, peer) for peer in range(peers))] * (peers * ctas > 1)
