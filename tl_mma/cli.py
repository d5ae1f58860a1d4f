"""The `tl-mma` command. Each subcommand is one function that declares its arguments and returns what runs it."""

import argparse
import re
import signal
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch

from tl_mma import layouts, ops
from tl_mma.layouts import pictures
from tl_mma.layouts.checks import as_int, progression, require_one_of, unknown
from tl_mma.layouts.smem import SWIZZLE_BYTES
from tl_mma.layouts.swizzle import HARDWARE_SWIZZLES
from tl_mma.ops.matmul import MAX_EXTENT

Run = Callable[[argparse.Namespace], None]

_FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "tf32": torch.float32}


def _numbers(text: str, what: str, counts: Sequence[int]) -> list[int]:
    """The numbers in "128x64", "128,64" or "Swizzle<3,4,3>"."""
    numbers = re.split(r"\s*[x,\s]\s*", text.lower().removeprefix("swizzle").strip("<>()[] "))
    if len(numbers) not in counts or not all(number.isdecimal() for number in numbers):
        raise ValueError(f"{text!r} is not {what}")
    return [int(number) for number in numbers]


def _swizzle_bytes(text: str) -> int:
    return 0 if text.lower() == "none" else _numbers(text.lower().removesuffix("b"), "a width in bytes", [1])[0]


def _takes_picture(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="write a .svg, .png or .pdf picture, and print no table")


def _show(thing: object, arguments: argparse.Namespace, operands: str = "") -> None:
    if arguments.output:
        pictures.draw(thing, arguments.output, operands=operands)
    else:
        pictures.tabulate(thing, operands=operands)


def atoms(parser: argparse.ArgumentParser) -> Run:
    """List the instructions that multiply these types on a target."""
    parser.add_argument("target", help=", ".join(layouts.TARGETS))
    for name, meaning in (("a", "type of A (default: any)"), ("b", "type of B (default: A's)")):
        parser.add_argument(name, nargs="?", help=meaning)
    parser.add_argument("--accumulator", metavar="TYPE")
    parser.add_argument("--family", help=", ".join(layouts.FAMILIES))

    def all_but_n(atom: layouts.MmaAtom) -> str:
        return re.sub(r"n\d+k", "n{N}k", atom.label) if atom.family not in ("mma.sync", "mfma") else atom.label

    def run(arguments: argparse.Namespace) -> None:
        query = arguments.target, arguments.a, arguments.b, arguments.accumulator, arguments.family
        for label, group in groupby(layouts.require_atoms(*query), all_but_n):
            legal_n = progression([atom.n for atom in group]).removeprefix("one of ")
            print(f"{label}  N = {legal_n}" if "{N}" in label else label)

    return run


def atom(parser: argparse.ArgumentParser) -> Run:
    """Show where an instruction keeps each element."""
    parser.add_argument("target")
    parser.add_argument("name", help="as `tl-mma atoms` lists it, or shortened: wgmma.m64n16k16.f32.f16.f16")
    parser.add_argument("--operands", default="", metavar="ABC", help="which matrices to show")
    _takes_picture(parser)
    return lambda arguments: _show(layouts.mma_atom(arguments.target, arguments.name), arguments, arguments.operands)


def tmem(parser: argparse.ArgumentParser) -> Run:
    """Show a tensor-memory layout, alone or tiled over a buffer."""
    parser.add_argument("letter", help=", ".join(layouts.TMEM_LETTERS))
    parser.add_argument("-n", "--n", type=int, default=64, help="the instruction's N (default: 64)")
    parser.add_argument("--shape", help="one CTA's buffer, such as 192x64 or 2x128x128")
    parser.add_argument("--dtype", default="f32")
    parser.add_argument("--storage-bits", type=int, default=32)
    parser.add_argument("--mode", default="interleaved", help="interleaved, non-interleaved (F) or duplicated (B)")
    _takes_picture(parser)

    def run(arguments: argparse.Namespace) -> None:
        layout = layouts.tmem_atom(arguments.letter, arguments.n)
        options = arguments.dtype, arguments.storage_bits, arguments.mode
        if arguments.shape is None and options == ("f32", 32, "interleaved"):
            return _show(layout, arguments)
        shape = _numbers(arguments.shape or f"{layout.m}x{layout.n}", "a shape such as 192x64", range(2, 9))
        _show(
            layouts.tile_tmem_atom((shape, arguments.dtype), layout, arguments.mode, arguments.storage_bits), arguments
        )

    return run


def swizzle(parser: argparse.ArgumentParser) -> Run:
    """Show a swizzle."""
    parser.add_argument("swizzle", help="a width in bytes (32, 64, 128), or CuTe's bits,base,shift")
    _takes_picture(parser)

    def run(arguments: argparse.Namespace) -> None:
        if "," in arguments.swizzle:
            return _show(layouts.Swizzle(*_numbers(arguments.swizzle, "bits,base,shift", [3])), arguments)
        width = _swizzle_bytes(arguments.swizzle)
        require_one_of(width, SWIZZLE_BYTES, "a swizzle's width in bytes")
        _show(HARDWARE_SWIZZLES[width, 16], arguments)

    return run


def tile(parser: argparse.ArgumentParser) -> Run:
    """Show a shared-memory tile, or its descriptors."""
    parser.add_argument("shape", help="MN x K, such as 128x64")
    parser.add_argument("dtype")
    parser.add_argument("--major", default="K", help="K (default) or MN")
    parser.add_argument("--swizzle", help="0, 32, 64 or 128 bytes (default: the widest that fits)")
    parser.add_argument("--swizzle-base", type=int, default=16, help="32 for MN-major tf32")
    parser.add_argument("--page-dense", action="store_true")
    parser.add_argument("--target", help="print the tile's descriptors for this target, in place of its table")
    _takes_picture(parser)

    def run(arguments: argparse.Namespace) -> None:
        mn, k = _numbers(arguments.shape, "a shape such as 128x64", [2])
        width = None if arguments.swizzle is None else _swizzle_bytes(arguments.swizzle)
        options = {"page_dense": arguments.page_dense, "swizzle_base_bytes": arguments.swizzle_base}
        smem_tile = layouts.SmemTile(mn, k, arguments.dtype, arguments.major, width, **options)
        if arguments.target:
            blocks = layouts.SmemDescriptor.k_blocks(smem_tile, arguments.target)
            print(blocks[0])
            print("K blocks add", ", ".join(str(block.encode() - blocks[0].encode()) for block in blocks))
        if arguments.output or not arguments.target:
            _show(smem_tile, arguments)

    return run


def layout(parser: argparse.ArgumentParser) -> Run:
    """Show any CuTe layout."""
    parser.add_argument("layout", help="shape:stride, such as '(4,(2,4)):(2,(1,8))'")
    _takes_picture(parser)
    return lambda arguments: _show(layouts.Layout.parse(arguments.layout), arguments)


def decode(parser: argparse.ArgumentParser) -> Run:
    """Print a descriptor field by field."""
    parser.add_argument("hex", help="the descriptor in hexadecimal")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--target", help="sm_90a or sm_100a, for a shared-memory descriptor (default: its version bit)")
    which.add_argument(
        "--kind", help="f16, tf32, f8f6f4, i8, mxf8f6f4, mxf4 or mxf4nvf4, for an instruction descriptor"
    )

    def run(arguments: argparse.Namespace) -> None:
        digits = re.fullmatch(r"(?:0x)?([0-9a-f]{1,16})[ul]*", re.sub(r"[_'\s]", "", arguments.hex.lower()))
        if not digits:
            raise ValueError(f"{arguments.hex!r} is not up to 16 hexadecimal digits, such as 0x4000004000010000")
        bits = int(digits[1], 16)
        if arguments.kind:
            print(layouts.InstructionDescriptor.decode(bits, arguments.kind))
        elif arguments.target or bits >> 32:
            print(layouts.SmemDescriptor.decode(bits, arguments.target or ("sm_100a" if bits >> 46 & 1 else "sm_90a")))
        else:
            raise ValueError(f"{bits:#x} fits 32 bits; give --kind for an instruction descriptor, or else --target")

    return run


def banks(parser: argparse.ArgumentParser) -> Run:
    """Count the bank conflicts of loading an operand from a row-major tile, and choose a swizzle."""
    parser.add_argument("target")
    parser.add_argument("shape", help="MN x K, such as 128x64")
    parser.add_argument("dtype")
    parser.add_argument("--atom", help="load this instruction's A with plain loads (default on NVIDIA: ldmatrix)")

    def run(arguments: argparse.Namespace) -> None:
        target, dtype = layouts.as_target(arguments.target), layouts.as_dtype(arguments.dtype)
        rows, columns = _numbers(arguments.shape, "a shape such as 128x64", [2])
        if arguments.atom or layouts.is_amd(target):
            name = arguments.atom or layouts.require_atoms(target, dtype)[0].label
            instruction = layouts.mma_atom(target, name)
            if instruction.a_dtype.bits != dtype.bits:
                raise ValueError(f"{instruction} multiplies {instruction.a_dtype}, not {dtype}")
            reader, pattern = f"A of {instruction}", layouts.AccessPattern.operand(instruction, "A")
        else:
            reader, pattern = "ldmatrix.x4", layouts.AccessPattern.ldmatrix(dtype)
        row_major = layouts.Layout((rows, columns), (columns, 1))
        print(f"{reader} on {target}\nunswizzled: {layouts.bank_conflicts(row_major, pattern, target, dtype)}")
        chosen = layouts.choose_swizzle(row_major, dtype, pattern, target)
        if chosen.bits:
            print(f"{chosen}: {layouts.bank_conflicts(row_major, pattern, target, dtype, chosen)}")

    return run


def _takes_product(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", nargs="+", metavar="M N K", help="three numbers, or MxNxK")
    parser.add_argument(
        "--dtype", default="bf16", help="f16, bf16, f32, or tf32 for f32 with TF32 allowed (default: bf16)"
    )
    parser.add_argument("--batch", type=int, default=1)
    orders = (
        "the contiguous axis of A, then of B (default: kk, as in a linear layer; a @ b of contiguous tensors is kn)"
    )
    parser.add_argument("--order", type=str.lower, choices=("kk", "kn", "mk", "mn"), default="kk", help=orders)
    parser.add_argument("--bias", action="store_true")
    parser.add_argument("--activation", help="relu, gelu, gelu_tanh or silu")
    parser.add_argument("--gated", action="store_true", help="gated_matmul instead of matmul")
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE", help="fix a field of the config")


def _product(arguments: argparse.Namespace, device: str) -> tuple[Any, list[torch.Tensor], dict[str, Any]]:
    """The op, its tensors and its options."""
    m, n, k = _numbers(" ".join(arguments.shape), "a shape such as 16 4096 4096", [3])
    batch = [arguments.batch] * (as_int(arguments.batch, "--batch") > 1)
    if max(m * arguments.batch, n, k) > MAX_EXTENT:
        raise ValueError(f"the shape is {m}x{n}x{k}, but N, K, and M times the batch may each be at most {MAX_EXTENT}")
    name = layouts.as_dtype(arguments.dtype).name
    if name not in _FLOATS:
        raise unknown("--dtype", arguments.dtype, _FLOATS)
    dtype = _FLOATS[name]
    if arguments.gated and arguments.bias:
        raise ValueError("a gated matmul has no bias; drop --bias or --gated")
    torch.backends.cuda.matmul.fp32_precision = "tf32" if name == "tf32" else "ieee"

    def matrix(rows: int, columns: int, is_row_major: bool) -> torch.Tensor:
        shape = (rows, columns) if is_row_major else (columns, rows)
        stored = torch.empty(*batch, *shape, dtype=dtype, device=device)
        stored = stored if stored.is_meta else stored.normal_()
        return stored if is_row_major else stored.mT

    weights = [matrix(k, n, arguments.order[1] == "n") for _ in range(1 + arguments.gated)]
    options = {"bias": torch.zeros(n, dtype=dtype, device=device)} if arguments.bias else {}
    options |= {"activation": arguments.activation} if arguments.activation else {}
    op = ops.gated_matmul if arguments.gated else ops.matmul
    return op, [matrix(m, k, arguments.order[0] == "k"), *weights], options


def _fixed(settings: list[str]) -> dict[str, Any]:
    def value(name: str, text: str) -> Any:
        if name.endswith("_shape"):
            return tuple(_numbers(text, f"a {name} such as 128x256x64", [3]))
        return int(text) if text.isdecimal() else {"true": True, "false": False}.get(text.lower(), text)

    for setting in settings:
        if "=" not in setting:
            raise ValueError(f"--set got {setting!r}, but takes FIELD=VALUE, such as cluster_shape=2x1x1")
    pairs = [[part.strip() for part in setting.split("=", 1)] for setting in settings]
    return {name.replace("-", "_"): value(name.replace("-", "_"), text) for name, text in pairs}


def plan(parser: argparse.ArgumentParser) -> Run:
    """Print the config that a matmul gets, the reason, and the predicted time. It needs no GPU."""
    _takes_product(parser)
    parser.add_argument("--target", help="default: the GPU's, or else sm_90a")
    parser.add_argument("--batch-invariant", action="store_true")
    parser.add_argument("--top", type=int, default=5, metavar="COUNT", help="how many candidates to list (default: 5)")

    def run(arguments: argparse.Namespace) -> None:
        op, tensors, options = _product(arguments, "meta")
        options |= {"batch_invariant": True} if arguments.batch_invariant else {}
        top, fixed = as_int(arguments.top, "--top"), _fixed(arguments.set)
        print(ops.plan(op, *tensors, candidates=top, fixed=fixed, target=arguments.target, **options))

    return run


def tune(parser: argparse.ArgumentParser) -> Run:
    """Time a matmul's leading configs on the GPU, and store the fastest for later calls."""
    _takes_product(parser)
    parser.add_argument("--candidates", type=int, default=16, metavar="COUNT", help="default: 16")

    def run(arguments: argparse.Namespace) -> None:
        if not torch.cuda.is_available():
            raise ValueError("there is no GPU to measure on; `tl-mma plan` predicts without one")
        op, tensors, options = _product(arguments, "cuda")
        print(ops.tune(op, *tensors, candidates=arguments.candidates, fixed=_fixed(arguments.set), **options))

    return run


SUBCOMMANDS = (plan, tune, atoms, atom, tmem, swizzle, tile, layout, decode, banks)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="tl-mma", description="Plan and tune matmuls, and look inside layouts.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for declare in SUBCOMMANDS:
        subparser = subparsers.add_parser(declare.__name__, help=declare.__doc__, description=declare.__doc__)
        subparser.set_defaults(run=declare(subparser))
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except BrokenPipeError:
        parser.exit(128 + signal.SIGPIPE)  # the reader, such as `head`, has seen enough
    except (ValueError, OSError) as error:
        parser.exit(2, f"tl-mma: {error}\n")


if __name__ == "__main__":
    main()
