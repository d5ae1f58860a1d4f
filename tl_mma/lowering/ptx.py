"""The NVIDIA instructions that move data and order it, as the PTX manual spells them."""

from functools import cache

from tl_mma.layouts import DType
from tl_mma.lowering.emitter import Instruction

# Addresses of shared memory whose accesses we order ourselves, and of a multiply's operands, which TileLang orders.
SHARED_ADDRESS = Instruction("shared_address", "mov.u32 %out, %0;", "s", "uint32")
OPERAND_ADDRESS = Instruction("operand_address", "mov.u32 %out, %0;", "s", "uint32")
# No hardware effect: it tells TileLang's barrier and liveness passes that an operand was in use up to here.
OPERAND_DONE = Instruction("operand_done", "", "s")
PEER_ADDRESS = Instruction("peer_address", "mapa.shared::cluster.u32 %out, %0, %1;", "r,r", "uint32")

# Taken through a shuffle, a warp's index is known to be uniform, and what follows from it uses uniform registers.
WARP_INDEX = Instruction("warp_index", "shfl.sync.idx.b32 %out, %0, 0, 31, 0xffffffff;", "r", "int32")
BROADCAST = Instruction("broadcast", WARP_INDEX.text, "r", "uint32")
KEEP = Instruction("keep", "shfl.sync.bfly.b32 %out, %0, 0, 31, 0xffffffff;", "r", "uint32")  # a lane's own value
GRID_BLOCKS = Instruction("grid_blocks", "mov.u32 %out, %nctaid.x;", "", "uint32")  # spares working it out again
ELECT = Instruction("elect", "elect.sync _|%out, 0xffffffff;", "", "bool")
SYNC_WARP = Instruction("sync_warp", "bar.warp.sync 0xffffffff;")
FENCE_ASYNC = Instruction("fence_async", "fence.proxy.async.shared::cta;")
# Were it relaxed, an earlier arrival at a peer could land after that peer had exited, which faults.
CLUSTER_ARRIVE = Instruction("cluster_arrive", "barrier.cluster.arrive.release;")
CLUSTER_WAIT = Instruction("cluster_wait", "barrier.cluster.wait;")

WAIT = Instruction("wait", "mbarrier.try_wait.parity.shared::cta.b64 %out, [%0], %1; // until true", "r,r")
ARRIVE = Instruction("arrive", "@%1 mbarrier.arrive.shared::cta.b64 _, [%0];", "r,p")
ARRIVE_AT_PEER = Instruction("arrive_at_peer", "@%1 mbarrier.arrive.shared::cluster.b64 _, [%0];", "r,p")
EXPECT_BYTES = Instruction("expect_bytes", "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;", "r,r")

LOAD_WORD = Instruction("load_word", "ld.shared.b32 %out, [%0];", "r", "int32")
STORE_WORD = Instruction("store_word", "st.shared.b32 [%0], %1;", "r,r")
STORE_VECTOR = Instruction("store_vector", "st.global.v4.b32 [%0], {%1};", "l,r*4")
GATHER_WORD = Instruction("gather_word", "cp.async.ca.shared.global [%0], [%1], 4;", "r,l")
ARRIVE_AFTER_GATHERS = Instruction("arrive_after", "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];", "r")

COMMIT_STORES = Instruction("commit_stores", "cp.async.bulk.commit_group;")


@cache
def wait_stores(pending: int) -> Instruction:
    """Wait until all but `pending` groups of this thread's TMA stores have read their shared memory."""
    return Instruction("wait_stores", f"cp.async.bulk.wait_group.read {pending};")


@cache
def set_registers(count: int, grow: bool) -> Instruction:
    return Instruction("set_registers", f"setmaxnreg.{'inc' if grow else 'dec'}.sync.aligned.u32 {count};")


@cache
def pin(dtype: DType, elements: int) -> Instruction:
    """No hardware effect: the compiler may not move these registers' other uses across it."""
    return Instruction("pin", "", registers("+", dtype, elements))


def registers(mode: str, dtype: DType, elements: int) -> str:
    """The signature entry for the registers that hold `elements` values."""
    kind, bits = {"f32": ("f", 32), "f64": ("d", 64)}.get(dtype.name, ("r", 32))
    return f"{mode}{kind}*{elements * dtype.bits // bits}"


def _tensor(rank: int, first: int) -> tuple[str, str]:
    """The text and signature of a tensor map and its coordinates, as operands `first` and up."""
    return f"[%{first}, {{{', '.join(f'%{first + 1 + axis}' for axis in range(rank))}}}]", "l" + ",r" * rank


@cache
def tma_load(rank: int, multicast: bool) -> Instruction:
    """Operands: destination, barrier, L2 policy, tensor map, coordinates, and with `multicast` a mask of blocks."""
    tensor, signature = _tensor(rank, 3)
    qualifier, mask = (".multicast::cluster", f" %{4 + rank},") if multicast else ("", "")
    return Instruction(
        "tma_load",
        f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes{qualifier}.L2::cache_hint "
        f"[%0], {tensor}, [%1],{mask} %2;",
        f"r,r,l,{signature}" + ",h" * multicast,
    )


@cache
def tma_prefetch(rank: int) -> Instruction:
    """Operands: tensor map, coordinates."""
    tensor, signature = _tensor(rank, 0)
    return Instruction("tma_prefetch", f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global {tensor};", signature)


@cache
def tma_store(rank: int) -> Instruction:
    """Operands: source, L2 policy, tensor map, coordinates."""
    tensor, signature = _tensor(rank, 2)
    text = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group.L2::cache_hint {tensor}, [%0], %1;"
    return Instruction("tma_store", text, f"r,l,{signature}")


@cache
def pack_pair(dtype: DType) -> Instruction:
    """Round two floats to 16 bits each; the first goes in the low half."""
    return Instruction("pack_pair", f"cvt.rn.{dtype}x2.f32 %out, %1, %0;", "f*1,f*1", "uint32")


@cache
def store_matrices(count: int, transposed: bool) -> Instruction:
    """Write `count` 8x8 matrices of 16-bit values. Operands: each lane's row address, then a register a matrix."""
    values = ", ".join(f"%{1 + matrix}" for matrix in range(count))
    return Instruction("store_matrices", _stmatrix(count, transposed, values), "r" + ",r" * count)


@cache
def store_rounded(dtype: DType, blocks: int, transposed: bool) -> Instruction:
    """`store_matrices` of 16x8 blocks of floats. Operands: the address, then each block's four registers."""
    halves = [(1 + block, first) for block in range(blocks) for first in (0, 2)]
    names = ", ".join(f"pair_{number}" for number in range(len(halves)))
    rounds = (
        f"cvt.rn.{dtype}x2.f32 pair_{number}, %{block}[{first + 1}], %{block}[{first}];"
        for number, (block, first) in enumerate(halves)
    )
    text = f"{{ .reg .b32 {names}; {' '.join(rounds)} {_stmatrix(len(halves), transposed, names)} }}"
    return Instruction("store_rounded", text, "r" + ",f*4" * blocks)


def _stmatrix(count: int, transposed: bool, values: str) -> str:
    return f"stmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 [%0], {{{values}}};"


@cache
def store_floats(count: int) -> Instruction:
    text = "st.shared.f32 [%0], %1;" if count == 1 else f"st.shared.v{count}.f32 [%0], {{%1}};"
    return Instruction("store_floats", text, f"r,f*{count}")


@cache
def load_words(count: int) -> Instruction:
    return Instruction("load_words", f"ld.shared{f'.v{count}' * (count > 1)}.b32 {{%0}}, [%1];", f"=r*{count},r")


@cache
def load_bits(bits: int) -> Instruction:
    return Instruction("load_bits", f"ld.shared.u{bits} %out, [%0];", "r", "int32")
