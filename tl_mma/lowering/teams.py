"""One copy of a role's code for several teams of threads. TileLang lowers it for the first team alone."""

from typing import Any

from tilelang import tvm
from tvm.tirx.stmt_functor import ir_transform, substitute

from tl_mma.lowering import ptx
from tl_mma.lowering.emitter import Instruction

tirx = tvm.tirx

TEAMS = "tl_mma.teams"  # an attribute around the code: its node is the first team's first thread, its value the size
_NUMBERS_THREADS = ("tl.get_warp_", "tl.tl_shuffle_elect", "tl::AllReduce", "tl::CumSum", "tl::CumMax")


def renumber_teams(function: Any) -> Any:
    """Give every team's threads and warps the numbers of the first's. This must come after all of TileLang's passes."""
    units: dict[Any, int] = {}  # how many threads each such number counts

    def note(node: Any) -> None:
        if isinstance(node, tirx.AttrStmt) and getattr(node.node, "thread_tag", "") == "threadIdx.x":
            units[node.node.var] = 1
        elif isinstance(node, tirx.Bind) and Instruction.of_call(node.value) == ptx.WARP_INDEX:
            units[node.var] = 32

    def rewrite(node: Any) -> Any:
        if getattr(node, "attr_key", "") != TEAMS:
            return None
        ir_transform(node.body, None, _refuse_what_teams_would_share, ["tirx.Call"])
        start, size = int(node.node), int(node.value)
        renumbered = {var: start // unit + (var - start // unit) % (size // unit) for var, unit in units.items()}
        return substitute(node.body, renumbered)

    return function.with_body(ir_transform(function.body, note, rewrite, ["tirx.AttrStmt", "tirx.Bind"]))


def _refuse_what_teams_would_share(call: Any) -> None:
    name = getattr(call.op, "name", "")
    name = call.args[0].value if name == "tirx.call_extern" else name
    is_fixed_barrier = name == "tirx.tvm_storage_sync" and all(isinstance(x, tirx.IntImm) for x in list(call.args)[1:])
    if is_fixed_barrier or name.startswith(_NUMBERS_THREADS):
        raise ValueError(
            f"a role with teams needs {name.partition('<')[0]}, which would mix up the teams' threads; write one role "
            "for each team"
        )
