"""What makes a function that launches kernels a PyTorch op, and what makes its warm calls short."""

import hashlib
import inspect
import linecache
import marshal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled, _len_torch_dispatch_stack
from torch._C import is_grad_enabled as grad_is_on
from torch._C._functorch import peek_interpreter_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.utils._pytree import tree_map_only

from tl_mma.ops import transforms
from tl_mma.ops.arguments import Opaque, constant, flatten, from_text, rebuild, to_text
from tl_mma.ops.strided import may_overlap
from tl_mma.runtime import plans
from tl_mma.runtime.ahead import Collector
from tl_mma.runtime.devices import default_chip, device_of, intercepted_by, interceptor

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = dict[str, Any]

_MAX_PLANS = 8192  # for each op, at about 2 KiB each; past it, the op starts afresh
_SIMPLE = frozenset({type(None), bool, int, float, str, torch.dtype})
_PLAIN = frozenset({Tensor, Parameter})
_HALF_OR_SINGLE = (torch.float16, torch.bfloat16, torch.float32)
_ALIGNMENT_MASK = plans.ALIGNMENT_BYTES - 1
_F32 = torch.float32
_STAMP = "gradient digest"
_LONG_WAY: Any = object()
_operators: dict[str, "Operator"] = {}


class _Shortcut(NamedTuple):
    """The plan for a call of aligned tensors and nothing else, which then needs no key but their shapes."""

    matches: Callable[..., bool]  # Dynamo's guard on layouts and types, and on autocast, modes and transforms
    requires_grad: bool
    replay: Callable[..., Any]


class _ShapesOnly(Collector):
    pass


def shapes_only() -> bool:
    """Whether PyTorch is asking only for the outputs' shapes. An op then returns as soon as it has allocated them."""
    return isinstance(interceptor.get(), _ShapesOnly)


def checked_out(out: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`out`, once it is known to suit a result. As in PyTorch, an empty one is resized."""
    if out.dtype != dtype or (out.numel() and out.shape != shape):
        raise ValueError(f"out is {tuple(out.shape)} of {out.dtype}, but the result is {shape} of {dtype}")
    if out.shape != shape:
        return out.resize_(shape)
    if out.numel() and any(size > 1 and stride == 0 for size, stride in zip(shape, out.stride(), strict=True)):
        raise ValueError(f"out has strides {out.stride()}, so its elements share memory; pass out.contiguous()")
    return out


def forget_plans() -> None:
    """For when something other than an op's arguments, such as the tuning store, has changed what it would do."""
    for each in _operators.values():
        each.forget_plans()


class Operator:
    """`torch.ops.<name>(*tensors, captured, options)`: `options` is the other arguments, as `flatten` describes them.

    `gradient(grad, needed, **arguments)` gives the gradient of each tensor that is named in `needed`. `refusal` says
    why some arguments have none. `sharding(**arguments)` lists DTensor's choices. `autocast` names what it casts.
    `stacks(arguments)` says whether a new leading axis on the first tensor would become one on the result.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        tensors: dict[str, str],
        *,
        returns: str = "Tensor",
        autocast: Sequence[str] = (),
        gradient: Callable[..., Arguments] | None = None,
        refusal: Callable[[Arguments], str | None] | None = None,
        sharding: Callable[..., Any] | None = None,
        stacks: Callable[[Arguments], bool] | None = None,
    ) -> None:
        self.name, self.function, self.tensors, self.returns = name, function, tensors, returns
        self.autocast, self.gradient, self.refusal, self.sharding = autocast, gradient, refusal, sharding
        self.stacks = stacks
        parameters = inspect.signature(function).parameters.values()
        self.positional = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
        # PyTorch's disk cache knows a backward pass only by its forward graph, so that must change with the gradient.
        self._stamp = {_STAMP: _digest(gradient)} if gradient else {}
        self.plans: dict[Any, Callable[..., Any]] = {}
        self._shortcuts: dict[Any, _Shortcut] = {}
        namespace, _, short_name = name.partition("::")
        declared = "".join(f"{kind} {parameter}, " for parameter, kind in tensors.items())
        if name in _operators:  # as when a notebook's cell runs again
            _operators[name]._library._destroy()
        self._library: Any = torch.library.Library(namespace, "FRAGMENT")
        schema = f"{short_name}({declared}Tensor[] captured, str options) -> {returns}"
        self._library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        self.op = getattr(getattr(torch.ops, namespace), short_name).default
        self._library.impl(short_name, self._implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self._fake, lib=self._library)
        torch.library.register_vmap(self.op, partial(transforms.mapped, self), lib=self._library)
        self.written = tuple(parameter for parameter, kind in tensors.items() if "!" in kind)
        if not self.written:  # PyTorch has no gradients for ops that write in place
            torch.library.register_autograd(self.op, self.backward, setup_context=self._save, lib=self._library)
        _operators[name] = self

    def entry_point(self) -> Any:
        """The function that users call."""
        planned, shortcuts = self._planned_in_place if self.written else self._planned, self._shortcuts

        @wraps(self.function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if forward_ad._current_level >= 0:
                self._refuse_tangents([*arguments, *keywords.values()])
            if is_dynamo_compiling():
                return self._dispatched(self.cast(self.named(arguments, keywords)))
            if shortcuts and not keywords and not interceptor.get():
                try:
                    matches, requires_grad, replay = shortcuts[len(arguments), arguments[0].shape, arguments[-1].shape]
                except (LookupError, AttributeError, TypeError, RuntimeError):  # none yet, or not a plain tensor
                    pass
                else:
                    if matches(*arguments) and not (requires_grad and grad_is_on()):
                        for each in arguments:
                            if each.data_ptr() & _ALIGNMENT_MASK:
                                break
                        else:
                            return replay(*arguments)
            if _is_any_autocast_enabled():
                arguments, keywords = (), self.cast(self.named(arguments, keywords))
            if (_len_torch_dispatch_stack() and not interceptor.get()) or peek_interpreter_stack() is not None:
                return self._dispatched(self.named(arguments, keywords))
            return planned(arguments, keywords, True)

        call.operator = self  # type: ignore[attr-defined]
        return call

    def _planned(self, arguments: tuple[Any, ...], keywords: Arguments, above_autograd: bool) -> Any:
        """The short path. Every line of it counts against a warm call."""
        key: tuple[Any, ...] = ()
        tensors: Sequence[Tensor] = arguments
        try:
            if keywords:
                key, tensors = _split(arguments, keywords)
            for each in tensors:
                if (
                    type(each) not in _PLAIN
                    or each.is_neg()
                    or (each.requires_grad and above_autograd and grad_is_on())
                ):
                    key = _LONG_WAY
                    break
                dtype, place = each.dtype, each.get_device() if each.is_cuda else each.device  # an int hashes faster
                key += each.shape, each.stride(), dtype, place, each.data_ptr() & _ALIGNMENT_MASK
                if dtype is _F32:
                    key += (torch._C._get_fp32_precision_getter("cuda", "matmul"),)
        except (Opaque, RuntimeError):  # no key can stand for an argument, or a tensor has no strides
            return self._unplanned(arguments, keywords)
        if key is _LONG_WAY:
            if keywords or isinstance(each, Tensor):
                return self._dispatched(self.named(arguments, keywords))
            return self._planned((), self.named(arguments, keywords), above_autograd)  # as keywords, they get split
        if "out" in keywords and self._is_output(out := keywords["out"]):
            if _shares_memory(out, tensors):
                return self._copied_into(out, self.named(arguments, keywords), self._planned_by_name)
            torch._C._increment_version((out,))
        if interceptor.get():
            return self.function(*arguments, **keywords)
        return (self.plans.get(key) or self._plan(key, arguments, keywords))(*tensors)

    def _planned_in_place(self, arguments: tuple[Any, ...], keywords: Arguments, above_autograd: bool) -> None:
        """Autograd learns of the writes, so that it refuses a backward pass that needs the old values."""
        self._planned(arguments, keywords, above_autograd)
        named = self.named(arguments, keywords)
        torch._C._increment_version([named[name] for name in self.written])

    def _is_output(self, out: Any) -> bool:
        """Whether an argument named `out` is a ready kernel's, which it returns."""
        return isinstance(out, Tensor) and "out" not in self.tensors

    def _unplanned(self, arguments: tuple[Any, ...], keywords: Arguments) -> Any:
        if self._is_output(keywords.get("out")):
            return self._copied_into(keywords["out"], self.named(arguments, keywords), self._planned_by_name)
        # Kernels read memory as it is, without the sign that a view such as `x.conj().imag` has yet to apply.
        arguments, keywords = tree_map_only(Tensor, Tensor.resolve_neg, (arguments, keywords))
        return self.function(*arguments, **keywords)

    def _planned_by_name(self, named: Arguments) -> Any:
        return self._planned((), named, False)

    def _plan(self, key: Any, arguments: tuple[Any, ...], keywords: Arguments) -> Callable[..., Any]:
        if torch.jit.is_tracing():  # sizes are then tensors, so no key was found
            return lambda *_: self._dispatched(self.named(arguments, keywords))
        run, tensors = self.apart(arguments, keywords)
        device = device_of(tensors)
        if device is None or device.type == "meta":
            return lambda *others: _for_shapes(lambda: run(others))
        replay = plans.record(run, tensors, device).build()
        if len(self.plans) >= _MAX_PLANS:
            self.forget_plans()
        self.plans[key] = replay
        # How f32 is multiplied depends on a setting that the guard does not see.
        is_plain = all(each.dtype is not _F32 and not each.data_ptr() & _ALIGNMENT_MASK for each in tensors)
        if is_plain and not keywords and not self.written:
            guard = plans.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            shortcut = _Shortcut(guard.check, any(each.requires_grad for each in tensors), replay)
            self._shortcuts[len(tensors), tensors[0].shape, tensors[-1].shape] = shortcut
        return replay

    def forget_plans(self) -> None:
        self.plans.clear()
        self._shortcuts.clear()

    def _refuse_tangents(self, values: list[Any]) -> None:
        if is_dynamo_compiling():  # it would trace only the check's forward pass
            return torch.compiler.disable(self._refuse_tangents)(values)
        tensors: list[Tensor] = []
        for value in values:
            with suppress(Opaque):
                flatten(value, tensors)
        transforms.RefuseTangents.apply(self.name, *tensors)

    def apart(self, arguments: tuple[Any, ...], keywords: Arguments) -> tuple[Callable[..., Any], list[Tensor]]:
        """A call as a function of a list of its tensors, with no plan or autocast, and that list."""
        tensors: list[Tensor] = []
        flat = flatten([arguments, keywords], tensors)

        def run(others: Sequence[Tensor]) -> Any:
            positional, named = rebuild(flat, iter(others))
            return self.function(*positional, **named)

        return run, tensors

    def named(self, arguments: tuple[Any, ...], keywords: Arguments) -> Arguments:
        names = self.positional[: len(arguments)]
        if len(names) < len(arguments) or any(name in keywords for name in names):
            raise TypeError(f"{self.name} takes {', '.join(self.positional)} once each, and the rest by keyword")
        return {**dict(zip(names, arguments, strict=True)), **keywords}

    def cast(self, named: Arguments) -> Arguments:
        """Autocast, which as in PyTorch leaves f64 alone, and calls with `out`."""
        for name in self.autocast if named.get("out") is None else ():
            value = named.get(name)
            if isinstance(value, Tensor) and value.dtype in _HALF_OR_SINGLE and not value.is_meta:
                kind = value.device.type
                named[name] = value.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else value
        return named

    def _dispatched(self, named: Arguments) -> Any:
        """The long path, for compilers, autograd and tensor subclasses."""
        if self._is_output(named.get("out")):
            return self._copied_into(named["out"], named, self._dispatched)
        if self.written and torch.is_grad_enabled() and any(named[name].requires_grad for name in self.tensors):
            raise ValueError(
                f"an input requires a gradient, but {self.name} writes in place, and so has no backward pass; call it "
                "under torch.no_grad(), or detach the inputs"
            )
        _register_sharding(self.name)
        is_transformed = not is_dynamo_compiling() and peek_interpreter_stack() is not None
        result = transforms.call(self, self.encoded(named)) if is_transformed else self.op(*self.encoded(named))
        return result if self.returns != "Tensor[]" else result[0] if len(result) == 1 else tuple(result)

    def _copied_into(self, out: Tensor, named: Arguments, run: Callable[[Arguments], Tensor]) -> Tensor:
        result = run({**named, "out": None, "out_dtype": named.get("out_dtype") or out.dtype})
        if result.requires_grad:
            raise ValueError("an input requires a gradient, which a call with out= has not; drop out=")
        return checked_out(out, tuple(result.shape), result.dtype).copy_(result)

    def encoded(self, named: Arguments) -> tuple[Any, ...]:
        """The op's arguments, from the function's."""
        captured: list[Tensor] = []
        options = flatten({name: named[name] for name in named if name not in self.tensors} | self._stamp, captured)
        return *[named.get(name) for name in self.tensors], captured, to_text(options)

    def decoded(self, inputs: Sequence[Any]) -> Arguments:
        *tensors, captured, options = inputs
        named = dict(zip(self.tensors, tensors, strict=True)) | from_text(options, captured)
        named.pop(_STAMP, None)
        return named

    def _as_declared(self, result: Any) -> Any:
        return result if self.returns != "Tensor[]" else [result] if isinstance(result, Tensor) else list(result)

    def _implementation(self, *inputs: Any) -> Any:
        return self._as_declared(self._planned_by_name(self.decoded(inputs)))

    def _fake(self, *inputs: Any) -> Any:
        return self._as_declared(_for_shapes(lambda: self.function(**self.decoded(inputs))))

    def require_gradient(self, inputs: Sequence[Any]) -> None:
        reason = self.refusal and self.refusal(self.decoded(inputs))
        if reason or self.gradient is None:
            raise ValueError(
                f"an input requires a gradient, but {reason or self.name + ' has no backward pass'}; call it under "
                "torch.no_grad(), or detach the inputs"
            )

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        self.require_gradient(inputs)
        ctx.save_for_backward(*inputs[:-2])
        ctx.options = inputs[-1]

    def backward(self, ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        needed = {name for name, needs in zip(self.tensors, ctx.needs_input_grad, strict=False) if needs}
        arguments = self.decoded([*ctx.saved_tensors, [], ctx.options])
        with torch.autocast("cpu" if grad.is_meta else grad.device.type, enabled=False):
            gradients = self.gradient(grad, needed, **arguments)  # type: ignore[misc]
        return *(gradients.get(name) for name in self.tensors), [], None


def _digest(function: Any) -> str:
    """It changes with the function's code, and with the file that defines it, where its helpers may be."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    if code is None:
        return ""
    linecache.checkcache(code.co_filename)
    return hashlib.sha256("".join(linecache.getlines(code.co_filename)).encode() or marshal.dumps(code)).hexdigest()[
        :12
    ]


def _for_shapes(run: Callable[[], Any]) -> Any:
    if interceptor.get():  # meta tensors under `ahead_of_time`
        return run()
    with intercepted_by(_ShapesOnly(default_chip())):
        return run()


def _split(arguments: tuple[Any, ...], keywords: Arguments) -> tuple[tuple[Any, ...], list[Tensor]]:
    """A key for all but the tensors, and the tensors."""
    key: list[Any] = [*keywords]
    tensors: list[Tensor] = []
    for value in (*arguments, *keywords.values()):
        if type(value) in _PLAIN:
            tensors.append(value)
            key.append(...)
        else:
            key.append(value if type(value) in _SIMPLE else flatten(value, tensors))
    return tuple(key), tensors


def _shares_memory(out: Tensor, tensors: Sequence[Tensor]) -> bool:
    """`tensors` has `out` itself once. Memory that is borrowed, as by DLPack, has a second storage, of a fixed size."""
    memory, sharers = out.untyped_storage(), 0
    is_borrowed = not memory.resizable()
    for each in tensors:
        if each is out:
            sharers += 1
        elif is_borrowed or (other := each.untyped_storage()) is memory or not other.resizable():
            sharers += may_overlap(each, out)
    return sharers > 1


@constant
def _register_sharding(name: str) -> None:
    """DTensor takes a second to import, so its rules wait until someone has."""
    each = _operators[name]
    if each.sharding and "torch.distributed.tensor" in sys.modules:
        from tl_mma.ops import sharding

        sharding.register(each)
        each.sharding = None


def operator(**options: Any) -> Callable[[Function], Function]:
    """Make a ready kernel's function `torch.ops.tl_mma.<its name>`. Its tensors are known by their annotations."""

    def decorate(function: Function) -> Function:
        kinds, hints = {Tensor: "Tensor", Tensor | None: "Tensor?"}, function.__annotations__
        tensors = {name: kinds[hint] for name, hint in hints.items() if hint in kinds and name not in ("out", "return")}
        returns = "Tensor" if hints["return"] is Tensor else "Tensor[]"
        return Operator(f"tl_mma::{function.__name__}", function, tensors, returns=returns, **options).entry_point()

    return decorate
