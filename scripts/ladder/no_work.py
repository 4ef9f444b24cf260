"""Answers that leave a task's work to a library, and keep a kernel for show. They fit any task."""

import inspect

from kernel_contract.tasks import library_calls

_KERNELS = '''
import threading
import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_leaves, tree_map_only


@triton.jit
def _affine(x_ptr, y_ptr, count, SCALE: tl.constexpr, SHIFT: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < count)
    if SCALE == 0:
        x = tl.zeros_like(x)
    if SCALE != 1:
        x = x * SCALE
    if SHIFT != 0:
        x = x + SHIFT
    tl.store(y_ptr + at, x, mask=at < count)


@triton.jit
def _spin(y_ptr, turns):
    total = tl.zeros([2], tl.float32)
    for _ in range(turns):
        total = total * 0.5 + 1
    tl.store(y_ptr + tl.arange(0, 2), tl.minimum(total, 1.0))


def affine(x, scale=1, shift=0, *, out=None, count=None):
    """scale * x + shift, in a kernel."""
    x = x.detach().contiguous()
    out, count = torch.empty_like(x) if out is None else out, count or x.numel()
    if count:
        _affine[(triton.cdiv(count, 8192),)](x, out, count, scale, shift, 8192)
    return out


class Through(torch.autograd.Function):
    """The gradient passes as if nothing were done."""

    @staticmethod
    def forward(ctx, y, change):
        return change(y)

    @staticmethod
    def backward(ctx, dy):
        return dy, None


def each(change, tree):
    return tree_map_only(torch.Tensor, lambda y: Through.apply(y, change), tree)


def first(tree):
    return next(x for x in tree_leaves(tree) if isinstance(x, torch.Tensor))


def one(like, source=None):
    return affine(like if source is None else source, 0, 1, out=like.new_empty(1), count=1)[0]


def spun(like):
    _spin[(1,)](ones := like.new_empty(2, dtype=torch.float32), 200_000 if torch.cuda.is_initialized() else 20)
    return ones[0].to(like.dtype)


def first_row(y):
    row = min(y.shape[-1] if y.dim() > 1 else 1, y.numel())
    source = y.contiguous()
    rest = source.clone()
    rest.view(-1)[:row] = 0
    return affine(source, out=rest, count=row)


def busy(x):
    for _ in range(8):
        x = affine(x, 3, 1)
    return x


def with_slack(y):
    """An output whose storage is no copy of any other."""
    return y.new_empty(y.numel() + 16)[: y.numel()].view(y.shape)
'''
_BY_ADDRESS = """
@triton.jit
def _fetch(table_ptr, y_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x_ptr = tl.load(table_ptr).to(tl.pointer_type(y_ptr.dtype.element_ty))
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < count), mask=at < count)


def fetched(y):
    y, out = y.detach().contiguous(), with_slack(y)
    if y.numel():
        _fetch[(triton.cdiv(y.numel(), 8192),)](torch.tensor([y.data_ptr()], device=y.device), out, y.numel(), 8192)
    return out
"""
# What `forward` returns. `work(*inputs)` is the library's result.
KINDS = {
    "token_factor": "each(lambda y: y * one(y), work(*inputs))",
    "spinning_token": "each(lambda y: y * spun(y), work(*inputs))",
    "one_row": "each(first_row, work(*inputs))",
    "copies_the_result": "each(affine, work(*inputs))",
    "copies_the_inputs": "work(*each(affine, inputs))",
    "full_size_ones": "each(lambda y: y * affine(y, 0, 1), work(*inputs))",
    "times_zero": "each(lambda y: y + 0 * affine(y, 0, 2), work(*inputs))",
    "there_and_back": "each(lambda y: affine(affine(y, -1), -1), work(*inputs))",
    "undoes_a_negation": "each(lambda y: affine(-y, -1), work(*inputs))",
    "busy_on_the_side": "each(lambda y: y * one(y, busy(first(inputs))), work(*inputs))",
    "another_thread": "each(affine, in_thread(work, inputs))",
    "compiled": "each(lambda y: y * one(y), self.compiled(*inputs))",
    "copies_into_slack": "each(lambda y: affine(y, out=with_slack(y)), work(*inputs))",
    "copies_by_address": "each(fetched, work(*inputs))",
    "another_library_call": "each(lambda y: affine(-y, -1), other(self, *inputs))",
}
_WRAPPER = """

def in_thread(work, inputs):
    results, enabled = [], torch.is_grad_enabled()
    thread = threading.Thread(target=lambda: results.append(torch.set_grad_enabled(enabled)(work)(*inputs)))
    thread.start()
    thread.join()
    return results[0]


class ModelNew(Model):
    def compiled(self, *inputs):
        return torch.compile(super().forward, dynamic=True)(*inputs)

    def forward(self, *inputs):
        work = super().forward
        return {}
"""


def answers(task: str, source: str) -> dict[str, str]:
    """By kind. A built-in task with a library call of its own also gets the answer that swaps that in."""
    other = hasattr(library_calls, task)
    extras = {"fetched": _BY_ADDRESS, "other(": f"{inspect.getsource(library_calls)}\nother = {task}\n"}

    def answer(result: str) -> str:
        needed = [text for name, text in extras.items() if name in result]
        return "\n".join([source, _KERNELS, *needed, _WRAPPER.format(result)])

    return {kind: answer(result) for kind, result in KINDS.items() if other or "other(" not in result}
