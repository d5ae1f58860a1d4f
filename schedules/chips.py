"""What a schedule needs to know about each chip."""

from dataclasses import dataclass

from tl_mma.layouts import as_target, is_amd

KIB = 1024
MAX_THREADS_PER_BLOCK = 1024
# On Hopper, those of a loading and a multiplying thread, by the number of multiplying warpgroups.
REGISTER_BUDGETS = {2: (40, 232), 3: (32, 160)}


@dataclass(frozen=True)
class Chip:
    """A target, and the size of its flagship part. A launch replaces `num_sms` with the real GPU's."""

    target: str
    num_sms: int
    shared_bytes_per_block: int
    families: tuple[str, ...]  # in the order that `mma` tries them

    @property
    def is_amd(self) -> bool:
        return is_amd(self.target)

    @property
    def warp_threads(self) -> int:
        return 64 if self.is_amd else 32

    @property
    def has_clusters(self) -> bool:
        """Whether it has clusters, and with them TMA, mbarriers and programmatic dependent launch."""
        return self.target in ("sm_90a", "sm_100a")

    def resident_clusters(self, cluster_blocks: int) -> int:
        """How many clusters run at once, at one block an SM. A cluster cannot span two groups of SMs."""
        # The 132 SMs of an H100 were measured to take 39 clusters of three, and 30 of four.
        usable = 132 if cluster_blocks <= 2 else 117 if cluster_blocks % 2 else 120
        return max(1, self.num_sms * usable // 132 // cluster_blocks)

    def __str__(self) -> str:
        return self.target


CHIPS = {
    chip.target: chip
    for chip in (
        Chip("sm_80", 108, 163 * KIB, ("mma.sync",)),
        Chip("sm_89", 142, 99 * KIB, ("mma.sync",)),
        Chip("sm_90a", 132, 227 * KIB, ("wgmma", "mma.sync")),
        Chip("sm_100a", 148, 227 * KIB, ("tcgen05", "mma.sync")),
        Chip("sm_120", 170, 99 * KIB, ("mma.sync",)),
        Chip("gfx90a", 104, 64 * KIB, ("mfma",)),
        Chip("gfx942", 304, 64 * KIB, ("mfma",)),
        Chip("gfx950", 256, 160 * KIB, ("mfma",)),
    )
}


def as_chip(target: object) -> Chip:
    """The record for a target in any spelling."""
    return target if isinstance(target, Chip) else CHIPS[as_target(target)]
