"""An algebra of operators in which the usual spellings of one computation are equal.

It is coarse on purpose: to take two tasks for one costs a task, and to take one for two leaks a test.
Splits are derived from its keys, so any change to them moves tasks between splits.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from kernel_contract.core.candidate import digest_of

_NO_WORK = re.compile(
    "float|half|bfloat16|double|long|int|bool|to|type(as)?|cuda|cpu|contiguous|clone|detach|(view|reshape|expand)(as)?"
    "|(un)?flatten|(un)?squeeze|permute|transpose|m?t|movedim|repeat(interleave)?|chunk|split|unbind|narrow|pad|flip"
    "|dropout|identity|neg|reciprocal|nantonum|values|indices|data"
)
_NUMBERS = re.compile("shape|size|n?dim|numel|len|dtype|device|item|stride|range")
_CONSTANTS = re.compile("(new)?(ones|zeros|full|empty|rand|randn)(like)?|arange|eye|(as)?tensor|linspace")
_SAME = {
    "add": "sub|subtract",
    "mul": "mult|multiply|div|divide|truediv",
    "matmul": "linear|(add|badd)?b?mm|mv|dot|einsum",
    "conv": "convtranspose",
    "sum": "mean",
    "max": "a?min|amax|maximum|minimum",
    "argmax": "argmin",
    "cummax": "cummin",
    "var": "std|varmean",
    "clamp": "clip|clampmin|clampmax|hardtanh|relu6",
    "sqrt": "rsqrt",
    "silu": "swish",
    "rmsnorm": "normalize",
    "groupnorm": "instancenorm",
    "norm": "vectornorm",
    "where": "maskedfill",
    "gather": "embedding|indexselect|take|takealongdim",
    "cat": "stack|concat",
    "compare": "[lg][te]|eq|ne",
    "interpolate": "upsample",
    "smoothl1": "huber",
}
# x times these functions of x, the outermost first.
_GATED_BY_ITSELF = {
    ("sigmoid",): "silu",
    ("erf",): "gelu",
    ("tanh", "add"): "gelu",
    ("tanh", "softplus"): "mish",
    ("clamp",): "hardswish",
    ("hardsigmoid",): "hardswish",
    ("sqrt", "sum", "square"): "rmsnorm",
    ("norm",): "rmsnorm",
}
_NORMS = ("rmsnorm", "layernorm", "groupnorm", "batchnorm")
# A bias or a gain makes no new structure of these.
_ABSORBS = {"add": ("matmul", "conv", *_NORMS), "mul": _NORMS}


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor. Terms that are computed alike have one `key`; only the same object is the same values."""

    op: str
    parts: frozenset[str] = frozenset()
    operands: tuple["Term", ...] = ()
    key: str = "tensor"


def given() -> Term:
    return Term("tensor")


def constant() -> Term:
    return Term("constant", key="constant")


@lru_cache(maxsize=4096)
def plain_name(written: str) -> str:
    name = re.sub(r"^adaptive|\dd$|loss$", "", written.lower().replace("_", ""))
    return next((plain for plain, others in _SAME.items() if re.fullmatch(others, name)), name)


def apply(op: str, operands: list[Term]) -> Term | None:
    """`op` is a plain name. Numbers are left out of `operands`, and a result that is a number is None."""
    if _CONSTANTS.fullmatch(op):
        return constant()
    if not operands or _NUMBERS.fullmatch(op):
        return None
    if _NO_WORK.fullmatch(op) or all(each.op == "constant" for each in operands):
        return operands[0]
    if op in _ABSORBS:
        return operands[0] if len(operands) == 1 else _arithmetic(op, *operands[:2])
    if op == "cat" and len(computed := {each.key: each for each in operands if each.op != "constant"}) == 1:
        return next(iter(computed.values()))
    return _term(op, {each.key for each in operands} - {"tensor"}, operands)


def _arithmetic(op: str, a: Term, b: Term) -> Term:
    if a is b:
        return apply("square", [a]) or a if op == "mul" else a
    for x, other in ((a, b), (b, a)):
        if op == "mul" and (fused := _GATED_BY_ITSELF.get(_way_down(other, x))):
            return apply(fused, [x]) or x
        if x.op in _ABSORBS[op] and other.op == "tensor":
            return x
    return _term(op, {key for x in (a, b) for key in (x.parts if x.op == op else [x.key])}, [a, b])


def _way_down(top: Term, bottom: Term) -> tuple[str, ...]:
    ops: list[str] = []
    while top is not bottom and top.operands and len(ops) < 3:
        ops.append(top.op)
        top = top.operands[0]
    return tuple(ops) if top is bottom else ()


def _term(op: str, parts: set[str], operands: list[Term]) -> Term:
    return Term(op, frozenset(parts), tuple(operands), digest_of(f"{op}{sorted(parts)}"))


def key_of(results: list[Term]) -> str:
    """A result that another is computed from adds nothing."""
    below, pending = set[Term](), [operand for each in results for operand in each.operands]
    while pending:
        if (term := pending.pop()) not in below:
            below.add(term)
            pending += term.operands
    return digest_of(repr(sorted({each.key for each in results if each not in below})))
