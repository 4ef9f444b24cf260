"""Serve `kernel[grid](...)` on the CPU: compile it for real, then interpret it."""

import inspect
import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import _allocation
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction, mangle_type

from kernel_contract.core.errors import describe
from kernel_contract.core.tensors import leaves
from kernel_contract.core.verdict import KernelUsage
from kernel_contract.runner.cpu import arithmetic, atomics, compiler, integers, libdevice, reductions, syntax
from kernel_contract.runner.cpu.memory import Bounds, IllegalAccess
from kernel_contract.runner.launches import CannotRun, Launches, TooManyPrograms

_MAX_GRID = (2**31 - 1, 65_535, 65_535)


@cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return stock.FunctionRewriter(function).rewrite_ast()


def _argument(value: Any, kind: Any) -> Any:
    """`kind` is its type in the compiled kernel, where an annotation holds and the integer 1 is a constant."""
    if kind == "constexpr":
        return value
    if isinstance(value, int | float):
        return arithmetic.scalar(value, tl.str_to_ty(kind or mangle_type(value), None))
    return stock._implicit_cvt(value)


def _kinds(function: Any, kernel: Any) -> dict[str, Any]:
    """Of the arguments. With no compiled kernel, only the declared constants are known."""
    if kernel:
        return dict(kernel.src.signature)
    return {each.name: "constexpr" for each in function.params if each.is_constexpr}


def _require_allocator() -> None:
    if isinstance(allocate := _allocation._allocator.get(), _allocation.NullAllocator):
        allocate(0, 0, 0)  # It raises what a GPU's launcher would.


def _call_helper(function: Any, *args: Any, **kwargs: Any) -> Any:
    code = _rewritten(function.fn).__code__
    interpreted = FunctionType(code, _namespace(function), None, function.fn.__defaults__)
    interpreted.__kwdefaults__ = function.fn.__kwdefaults__
    return interpreted(*args, **kwargs)


_namespaces: dict[Any, dict[str, Any]] = {}


def _namespace(function: Any) -> dict[str, Any]:
    """A kernel's globals as the compiler would resolve them. Valid for one launch."""
    if function.fn not in _namespaces:
        scope = {**function.fn.__globals__, **inspect.getclosurevars(function.fn).nonlocals}
        resolved = {name: libdevice.resolve(value) for name, value in scope.items()}
        _namespaces[function.fn] = {**syntax.BUILTINS, **resolved}
    return _namespaces[function.fn]


def install(launches: Launches, is_own: Callable[[Any], bool] = bool, *, compile_too: bool = True) -> None:
    compiler.install()
    arithmetic.install()
    atomics.install()
    integers.install()
    reductions.install()
    syntax.install()
    bounds = Bounds(launches)
    bounds.install()
    compile_only = JITFunction.run

    def run(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        kernel = compile_only(function, *args, grid=grid, warmup=True, **kwargs) if compile_too else None
        usage = compiler.usage(kernel) if compile_too else KernelUsage(name=function.__name__)
        if warmup:
            return kernel
        bound = function.signature.bind(*args, **{k: v for k, v in kwargs.items() if k in function.arg_names})
        bound.apply_defaults()
        sizes = [*map(int, grid(dict(bound.arguments)) if callable(grid) else grid), 1, 1][:3]
        if any(size > most for size, most in zip(sizes, _MAX_GRID, strict=True)):
            raise RuntimeError(f"the grid {tuple(sizes)} is above CUDA's limits of {_MAX_GRID}")
        if kernel and kernel.metadata.global_scratch_size:
            _require_allocator()
        launches.count += (own := is_own(function))
        launches.kernels[usage] = None
        launches.programs = max(launches.programs, math.prod(sizes))
        launches.grid_height = max(launches.grid_height, *sizes[1:])
        if launches.max_programs and launches.programs > launches.max_programs:
            raise TooManyPrograms(launches.programs)
        tensors = leaves(
            [v if isinstance(v, torch.Tensor) else getattr(v, "base", v) for v in bound.arguments.values()]
        )
        if not (own and launches.disabled):
            bounds.allow(tensors)
            # A program that spins on an earlier one needs them in order.
            reverse = launches.reverse and "while " not in function.src
            with launches.witnessed("", tensors) if own else nullcontext():
                _interpret(function, bound.arguments, _kinds(function, kernel), sizes, reverse=reverse)
        return kernel

    JITFunction.run = run
    JITFunction.__call__ = _call_helper
    # tl.sum and its kin are also tensor methods, and Python binds only descriptors.
    for member in vars(tl.tensor).values():
        if isinstance(member, JITFunction):
            member.__class__ = _Method


class _Method(JITFunction):
    def __get__(self, tensor: Any, owner: Any = None) -> Any:
        if tensor is None or not isinstance(tensor.handle, stock.TensorHandle):
            return self
        return lambda *args, **kwargs: self(tensor, *args, **kwargs)


def _interpret(
    function: Any, arguments: dict[str, Any], kinds: dict[str, Any], sizes: list[int], *, reverse: bool
) -> None:
    # It patches the language modules that it finds among a function's globals.
    scope = stock._patch_lang(SimpleNamespace(__globals__={"core": tl.core, "tl": tl}))
    try:
        scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
        scope.set_attr(tl, "range", syntax.loop)
        libdevice.patch(scope)
        values = {name: _argument(value, kinds.get(name)) for name, value in arguments.items()}
        stock.interpreter_builder.set_grid_dim(*sizes)
        order = [range(size)[:: -1 if reverse else 1] for size in reversed(sizes)]
        with np.errstate(all="ignore"):
            for z, y, x in itertools.product(*order):
                stock.interpreter_builder.set_grid_idx(x, y, z)
                function(**values)
    except IllegalAccess:
        raise
    except Exception as error:
        # The compiler accepted this kernel, so the fault is the interpreter's.
        raise CannotRun(f"Triton's interpreter cannot run {function.__name__}: {describe(error, 300)}") from error
    finally:
        scope.restore()
        _namespaces.clear()
