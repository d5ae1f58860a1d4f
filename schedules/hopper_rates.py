"""The constants of Hopper's cost model."""

from dataclasses import dataclass, replace

from tl_mma.schedules.matmul_problem import FEW_ROWS, FORMS, MatmulProblem


@dataclass(frozen=True)
class Rates:
    """Fitted to an H100 SXM by `python -m benchmarks.fit_cost_model`."""

    launch_us: float = 1.27
    cold_start_us: float = 0.323  # more, if the block cannot start up beside the previous kernel's
    cluster_start_us: float = 0.322
    large_cluster_start_us: float = (
        0  # more again for three blocks and up, which start only when all their SMs are free
    )
    cycles_per_us: float = 1.63e03
    lone_consumer_cycles: float = 8.85  # between two instructions, where no other warpgroup fills the gap
    sm_bytes_per_us: float = 2e05
    load_latency_us: float = 0.905  # all stages but one are in flight for this long
    tile_us: float = 0.0371
    transposed_store_factor: float = 1.0  # under swap_ab
    half_sector_factor: float = 1.0  # on the bytes written, where tiles start in the middle of 32 bytes
    half_sector_store_factor: float = 1.0  # likewise on the time of a store
    exposed_finish_share: float = 0  # of the last tile's finish, the part during which nothing is loaded
    dispatch_cycles: float = 1e-03  # of a step, to branch to the instruction of the tile's width
    store_us_per_element: float = 3.55e-05
    cluster_sum_us: float = 0.277
    cluster_sum_us_per_byte: float = 2.69e-05
    cluster_part_us: float = 1e-03  # for each block past the second, whose part the owner adds in its turn
    add_partitions_us: float = 1.5
    partition_bytes_per_us: float = 2.92e06
    memory_bytes_per_us: float = 2.92e06
    prefetch_share: float = 0.5  # of the prefetched bytes, those that come while memory would be idle
    reread_share: float = 0  # of B, what blocks that want the same tile read from memory again
    imbalance_exponent: float = 0.107
    idle_sms_exponent: float = 1e-06  # few blocks may all land in a few groups of SMs, whose links are then the limit
    l2_bytes_per_us: float = 1.77e07
    l2_slice_bytes_per_us: float = 1e09  # requests that SMs of one group make together reach the slices once
    sm_groups: float = 8
    multicast_factor: float = 1.0  # on the bytes that a cluster asks for together
    cluster_exponent: float = 0  # consecutive clusters go to different groups, and so merge fewer requests
    drift_steps: float = 1e09  # after this many, blocks have drifted too far apart for that; sooner with a deep ring
    # Random data draws more than the card's 700 W, so a long product takes as long as its energy does.
    energy_us_per_flop: float = 6.8e-10
    energy_us_per_shared_byte: float = 1.54e-08
    energy_us_per_l2_byte: float = 1.12e-09
    step_sharpness: float = 5.07  # limits that are close slow each other down: they combine as a norm of this order
    total_sharpness: float = 3.65
    # What a warpgroup does between its multiplies, one thing after another.
    promotion_us: float = 0.116
    promotion_us_per_register: float = 9.5e-04
    dequantise_us: float = 0.3  # for 64 rows of a step
    dequantise_issue_us: float = 0.25  # of that, the part that no other warpgroup can overlap
    by_warps_factor: float = 0.835  # on both, where mma.sync multiplies
    realign_us: float = 0.118  # for 64 rows and 64 of K
    split_us: float = 0.4  # for 64 rows of a step of f32 weights
    shifted_row_bytes: float = 76  # what a row that starts inside a line of L2 costs, beyond its own bytes


FEW_ROWS_OR_QUANTISED = Rates()
MANY_ROWS = Rates(
    launch_us=0.0787,
    cold_start_us=0.318,
    cluster_start_us=0.689,
    large_cluster_start_us=0.307,
    cycles_per_us=1.43e03,
    lone_consumer_cycles=0,
    sm_bytes_per_us=1.5e05,
    load_latency_us=1.16,
    tile_us=0.466,
    transposed_store_factor=1.22,
    half_sector_factor=1.1,
    half_sector_store_factor=1.45,
    exposed_finish_share=0.858,
    dispatch_cycles=0,
    store_us_per_element=6.45e-05,
    cluster_sum_us=0.324,
    cluster_sum_us_per_byte=1.46e-05,
    cluster_part_us=0.227,
    add_partitions_us=0.641,
    partition_bytes_per_us=1.94e06,
    memory_bytes_per_us=3.16e06,
    prefetch_share=0.228,
    reread_share=0.463,
    imbalance_exponent=0.287,
    idle_sms_exponent=0.243,
    l2_bytes_per_us=4.59e08,
    l2_slice_bytes_per_us=8.4e06,
    sm_groups=11.9,
    multicast_factor=1.31,
    cluster_exponent=0.427,
    drift_steps=1.02e04,
    energy_us_per_flop=1.03e-10,
    energy_us_per_shared_byte=2.38e-08,
    energy_us_per_l2_byte=2.35e-08,
    step_sharpness=8.29,
    total_sharpness=6.26,
)
GROUPS = Rates(  # fitted to kernels like theirs, which neither prefetch nor form large clusters
    launch_us=1.29,
    cluster_start_us=0.251,
    cycles_per_us=1.63e03,
    lone_consumer_cycles=0.84,
    sm_bytes_per_us=1.62e05,
    load_latency_us=1.01,
    tile_us=0.0469,
    transposed_store_factor=1.45,
    half_sector_factor=1.64,
    dispatch_cycles=54.6,
    store_us_per_element=5.86e-05,
    cluster_sum_us=0.563,
    cluster_sum_us_per_byte=1.66e-05,
    memory_bytes_per_us=2.87e06,
    imbalance_exponent=0.102,
    l2_bytes_per_us=3.04e08,
    l2_slice_bytes_per_us=8.1e06,
    drift_steps=2.38e03,
    energy_us_per_flop=7.92e-10,
    energy_us_per_shared_byte=4.99e-09,
    energy_us_per_l2_byte=7.61e-10,
    step_sharpness=7.69,
    total_sharpness=4.6,
)
INT4_WEIGHTS = Rates(  # fitted apart, to shapes of the int4 benchmark
    launch_us=1.33,
    cold_start_us=0.253,
    cluster_start_us=0.0565,
    cluster_sum_us=0.229,
    cluster_sum_us_per_byte=1.41e-05,
    store_us_per_element=7.6e-05,
    memory_bytes_per_us=3.24e06,
    imbalance_exponent=0.297,
    total_sharpness=2.89,
    step_sharpness=8.67,
    dequantise_us=0.229,
    dequantise_issue_us=0.22,
    load_latency_us=0.878,
    tile_us=0.0593,
)
MISALIGNED = replace(  # L2 no longer merges the requests of neighbouring SMs
    MANY_ROWS,
    sm_bytes_per_us=1.49e05,
    load_latency_us=1.39,
    l2_bytes_per_us=9.51e06,
    l2_slice_bytes_per_us=2.44e07,
    sm_groups=1.96,
    multicast_factor=1.04,
    energy_us_per_l2_byte=9.33e-09,
    shifted_row_bytes=54,
)
SHIFTED = Rates(
    launch_us=0.447,
    cold_start_us=0.609,
    cluster_start_us=0.0487,
    cycles_per_us=1.49e03,
    lone_consumer_cycles=0.026,
    sm_bytes_per_us=1.01e05,
    load_latency_us=1.21,
    tile_us=0.338,
    transposed_store_factor=2.25,
    half_sector_factor=1.25,
    dispatch_cycles=0.138,
    store_us_per_element=2.87e-05,
    cluster_sum_us=0.0404,
    cluster_sum_us_per_byte=1.99e-05,
    cluster_part_us=0.0498,
    add_partitions_us=2.7,
    partition_bytes_per_us=1.11e06,
    memory_bytes_per_us=2.96e06,
    prefetch_share=0.00922,
    imbalance_exponent=0.0681,
    idle_sms_exponent=0.198,
    l2_bytes_per_us=2.77e07,
    l2_slice_bytes_per_us=6.3e06,
    sm_groups=5.3,
    drift_steps=5.08e03,
    energy_us_per_flop=2.98e-10,
    energy_us_per_shared_byte=3.08e-08,
    energy_us_per_l2_byte=1.23e-08,
    step_sharpness=13,
    total_sharpness=5.35,
    realign_us=0.0947,
    shifted_row_bytes=59.1,
)


def rates_for(problem: MatmulProblem) -> Rates:
    if FORMS[problem.form].int4_groups:
        return INT4_WEIGHTS
    if FORMS[problem.form].shifted:
        return SHIFTED
    if problem.misalignment and problem.m > FEW_ROWS:
        return MISALIGNED
    if problem.dtype.bits > 8 and problem.groups:
        return GROUPS
    return MANY_ROWS if problem.dtype.bits > 8 and problem.m > FEW_ROWS else FEW_ROWS_OR_QUANTISED
