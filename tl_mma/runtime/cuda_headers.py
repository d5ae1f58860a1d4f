"""Only the declarations that a kernel uses. Parsing all of TileLang's and CUTLASS's headers is most of nvcc's time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tilelang.env import TILELANG_TEMPLATE_PATH

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include\s*[<"]([^>"]+)[>"].*\n', re.MULTILINE)
_TEXT_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_STRUCTURE = re.compile(  # text, a directive, a macro that declares functions, a namespace, or punctuation
    r'"(?:\\.|[^"\\\n])*"|^[ \t]*#(?:\\\n|.)*\n|^TL_\w+\([^;{]*?\)$|\bnamespace\s*[\w:]*\s*\{|[{};]', re.MULTILINE
)
_NAME = re.compile(r"\b[A-Za-z_]\w*")
_DECORATION = re.compile(r"template\s*<(?:[^<>]|<[^<>]*>)*>|\b(?:alignas|__\w*align__|decltype)\s*\([^()]*\)")
_DECLARED = re.compile(r"\b(?:struct|class|union|enum(?: class)?)\s+(\w+)|(\w+)\s*(?:<[^()=]*>\s*)?[(=;\[]")
# An instruction takes only the address, and the fp8 types would bring in all of CuTe's.
_FP8_OPERAND = re.compile(r'("s", \(&\(\(\()fp8_e\d_t(?=\*\))')
_TEMPLATES = "tl_templates/cuda/"

# What TileLang's declarations take from other libraries, by the names that give each away.
_LIBRARIES = {
    "cuda.h": r"CUtensorMap\w*",
    "cuda_fp16.h": r"(?:__)?half2?(?:_raw)?|__\w*half\w*",
    "cuda_bf16.h": r"\w*nv_bfloat16\w*|__\w*bfloat16\w*",
    "cuda_fp8.h": r"__nv_\w*fp8\w*",
    "cutlass/half.h": r"half_t",
    "cutlass/bfloat16.h": r"bfloat16_t",
    "cute/numeric/numeric_types.hpp": r"float_e\dm\d_t|tfloat32_t",
    "cutlass/arch/reg_reconfig.h": r"warpgroup_reg_\w+",
    "cutlass/fast_math.h": r"fast_(?:exp|log|sqrt|sin|cos|tanh)",
    "cute/arch/config.hpp": r"CUTE_ARCH_\w+",
}
_ALWAYS = ("cstdint", "cstdio", "type_traits", "math_constants.h")

# nvcc puts cuda_runtime.h before every source, and with it <cmath> and the host's API. Its guard keeps it out.
_WITHOUT_RUNTIME = "-D__CUDA_RUNTIME_H__"
# Likewise the guards of what device_functions.h brings in, each with the names that need it.
_SELDOM_NEEDED = {
    r"\w*[aA]tomic\w*": ["DEVICE_ATOMIC_FUNCTIONS", *(f"SM_{chip}_ATOMIC_FUNCTIONS" for chip in (20, 32, 35, 60))],
    r"__(?:ld|st|funnelshift_)\w\w?": ["SM_32_INTRINSICS"],
    r"tex\w*": ["TEXTURE_INDIRECT_FUNCTIONS"],
    r"surf\w*": ["SURFACE_INDIRECT_FUNCTIONS"],
}
_DEVICE_BASICS = """#include <stdint.h>
#include <crt/host_defines.h>
#include <vector_functions.h>
#include <device_launch_parameters.h>
#include <crt/device_functions.h>
#include <math_constants.h>
struct alignas(128) CUtensorMap { uint64_t opaque[16]; };
extern "C" __device__ __device_builtin__ float fabsf(float);
"""
# The deleted overload makes a call with mixed types an error, where it would otherwise go through float.
_EXTREME = """extern "C" __device__ __device_builtin__ float f{name}f(float, float);
template <class X> __device__ __forceinline__ X {name}(X a, X b) {{ return a {beats} b ? a : b; }}
__device__ __forceinline__ float {name}(float a, float b) {{ return f{name}f(a, b); }}
__device__ double {name}(double, double) = delete;
"""
_BARE = _DEVICE_BASICS + _EXTREME.format(name="min", beats="<") + _EXTREME.format(name="max", beats=">")

# The two helpers that would otherwise bring in all of CuTe's types.
_HELPERS = """namespace cute { __device__ __forceinline__ unsigned elect_one_sync() {
  unsigned chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
} }
namespace cutlass { __device__ __forceinline__ int warp_in_block() { return threadIdx.x / 32; } }
#define canonical_warp_idx warp_in_block
"""

# A kernel that only moves 16-bit values, widens them, or rounds floats to store them, needs none of their arithmetic.
_STORAGE_ONLY = {
    "bfloat16_t": {"ptx": "bf16", "widen": "x = __uint_as_float(unsigned(bits) << 16);"},
    "half_t": {"ptx": "f16", "widen": 'asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));'},
}
_STORAGE_TYPE = """namespace cutlass {{ struct {name} {{
  unsigned short bits;
  {name}() = default;
  template <class X> explicit {name}(X) = delete;
  __device__ explicit {name}(float x) {{ asm("cvt.rn.{ptx}.f32 %0, %1;" : "=h"(bits) : "f"(x)); }}
  __device__ explicit operator float() const {{ float x; {widen} return x; }}
}}; }}
"""


@dataclass(frozen=True)
class _Piece:
    """A declaration at a header's top level, or with no `names` the text that frames those."""

    text: str
    names: frozenset[str] | None = None


def _uncommented(text: str) -> str:
    return _TEXT_OR_COMMENT.sub(lambda match: match[1] or " ", text)


def _names(text: str) -> set[str]:
    return set(_NAME.findall(_TEXT_OR_COMMENT.sub(" ", text)))


@cache
def _header(name: str) -> tuple[_Piece | str, ...]:
    """A header's pieces in order, and among them the names of the TileLang headers that it includes."""
    return tuple(_split(_uncommented(Path(TILELANG_TEMPLATE_PATH, _TEMPLATES, name).read_text())))


def _split(text: str) -> Iterator[_Piece | str]:
    start = depth = 0
    for match in _STRUCTURE.finditer(text):
        token, piece = match[0].strip(), text[start : match.end()]
        if depth == 0 and token.startswith("#") and piece.strip() == token:
            if included := _INCLUDE.match(match[0]):
                yield from [Path(included[1]).name] * ('"' in token and "/" not in included[1].removeprefix("./"))
            elif not token.startswith("#pragma once"):
                yield _Piece(piece)
        elif depth == 0 and token.startswith("TL_"):
            macro = re.search(rf"#define {token.partition('(')[0]}\b(?:\\\n|.)*", text)
            yield _Piece(piece + "\n", frozenset(re.findall(r"TL_DEVICE[^(]*?(\w+)\(", macro[0] if macro else "")))
        elif depth == 0 and (token.startswith("namespace") or token == "}"):
            yield _Piece(piece)
        else:
            depth += token.endswith("{") - (token == "}")
            if depth or token not in ";}" or (token == "}" and text[match.end() :].lstrip().startswith(";")):
                continue
            declared = _DECLARED.search(_DECORATION.sub("", piece))
            yield _Piece(piece + "\n", frozenset(filter(None, declared.groups() if declared else ())))
        start = match.end()


def _pieces(headers: list[str], seen: set[str]) -> Iterator[_Piece]:
    for name in headers:
        if name not in seen:
            seen.add(name)
            for each in _header(name):
                yield from _pieces([each], seen) if isinstance(each, str) else [each]


def trimmed(source: str) -> Iterator[tuple[str, list[str]]]:
    """`source` with what it uses from TileLang's headers in place of them, every overload included, and nvcc's options.

    The shortest version comes first, and may lack a declaration. There is none for a source that needs instruction
    templates, which are CUTLASS's through and through.
    """
    headers = [name.removeprefix(_TEMPLATES) for name in _INCLUDE.findall(source) if name.startswith(_TEMPLATES)]
    if any("/" in name for name in headers):
        return
    body = _INCLUDE.sub(lambda match: "\n" if match[1].startswith((_TEMPLATES, "cuda.h")) else match[0], source)
    body = _FP8_OPERAND.sub(r"\1uchar1", body)
    pieces = list(_pieces([name for name in headers if name.endswith(".h")], set()))
    if not re.search(r"fp8_|float_e\dm\d", body):  # overloads for fp8 cannot be chosen, and they cost the most
        pieces = [
            piece for piece in pieces if not re.search(r"\((?:const )?float_e\dm\d_t", piece.text.partition("{")[0])
        ]
    used = _names(body)
    kept: set[_Piece] = set()
    while wanted := {piece for piece in pieces if piece.names and piece.names & used} - kept:
        kept |= wanted
        used.update(*(_names(piece.text) for piece in wanted))
    declarations = "".join(piece.text for piece in pieces if piece.names is None or piece in kept)
    uses = body + "".join(piece.text for piece in kept if not piece.text.lstrip().startswith("using cutlass::"))
    needed, stand_ins = _libraries(used, uses)
    rest = stand_ins + declarations + "\n#line 1\n" + body
    if needed in ([], ["cuda.h"]):
        unused = [guards for marks, guards in _SELDOM_NEEDED.items() if not re.search(rf"\b{marks}\b", " ".join(used))]
        options = [_WITHOUT_RUNTIME, *(f"-D__{guard}_H__" for guards in unused for guard in guards)]
        yield _BARE + _includes(["type_traits"] * ("std" in used)) + rest, options
    yield _includes([*_ALWAYS, *needed]) + rest, []


def _includes(headers: list[str]) -> str:
    return "".join(f"#include <{name}>\n" for name in headers)


def _libraries(used: set[str], uses: str) -> tuple[list[str], str]:
    """The headers that declare the names from CUDA and CUTLASS, and our own text for the rest of those names."""
    storage_only = {name for name in _STORAGE_ONLY if not re.search(rf"(?<!\] = \(\()\b{name}\b(?!\*| \w+\[)", uses)}
    words = " ".join(used - storage_only)
    needed = [name for name, marks in _LIBRARIES.items() if re.search(rf"\b(?:{marks})\b", words)]
    helpers = _HELPERS * ("elect_one_sync" in used)
    if any(name.startswith(("cutlass/", "cute/")) for name in needed):
        return needed + [f"cutlass/{name.removesuffix('_t')}.h" for name in sorted(storage_only & used)], helpers
    types = "".join(_STORAGE_TYPE.format(name=name, **_STORAGE_ONLY[name]) for name in sorted(storage_only))
    return needed, types + helpers
