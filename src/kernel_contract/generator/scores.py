"""What attention does to its scores, which are [batch, heads, queries, length]."""

from typing import Any

from kernel_contract.generator import common
from kernel_contract.generator.draft import Draft
from kernel_contract.generator.step import Exact, Number, Size, Step, Tensor, Weight

_POSITIONS = "positions = torch.arange({x}.shape[-2], device={x}.device)"
_DISTANCE = (_POSITIONS, "distance = positions[:, None] - positions")
_BIASES = (
    Step("add a bias", "{h} + {bias}", bias=Tensor("heads, length, length")),
    Step(
        "add ALiBi's bias",
        *_DISTANCE,
        "{h} - {slopes}[:, None, None] * distance.abs()",
        slopes=Tensor("heads", "torch.rand({}) / 8", (0, 1)),
    ),
    Step(
        "add a bias by relative position",
        *_DISTANCE,
        "table = {relative}",
        "{h} + table[:, distance.abs().clamp(max=table.shape[1] - 1)]",
        buckets=Size((32, 128)),
        relative=Weight("heads, buckets"),
        smooth=False,
    ),
)
_SPAN = Number((64, 128, 256), passed=True)


def _hiding(what: str, hidden: str, **operands: Any) -> Step:
    lines = _DISTANCE if "distance" in hidden else [_POSITIONS]
    code = (*lines, f"masked = {hidden}", "{h}.masked_fill(masked, -torch.inf)")
    return Step(f"hide {what}", *code, **operands)


_MASKS = (
    (
        _hiding("the future", "distance < 0"),
        _hiding("all but a causal window", "(distance < 0) | (distance >= {window})", window=_SPAN),
        _hiding("all but a window on both sides", "distance.abs() > {window}", window=_SPAN),
        _hiding("other chunks", "positions[:, None] // {chunk} != positions // {chunk}", chunk=_SPAN),
        _hiding("the future, after a prefix", "(distance < 0) & (positions >= {prefix})", prefix=_SPAN),
    ),
    _hiding("the padding", "positions >= {lengths}[:, None, None, None]", lengths=common.LENGTHS),
    _hiding(
        "the future and the padding",
        "(distance < 0) | (positions >= {lengths}[:, None, None, None])",
        lengths=common.LENGTHS,
    ),
    _hiding(
        "the future and other documents",
        "(distance < 0) | ({documents}[:, None, :, None] != {documents}[:, None, None, :])",
        documents=Exact("torch.randint(4, (batch, length)).sort().values"),
    ),
)
_SINK = Step(
    "take the softmax beside a sink",
    "sink = {sinks}[:, None, None].expand(*{h}.shape[:-1], 1)",
    "torch.cat([{h}, sink], dim=-1).softmax(-1)[..., :-1]",
    sinks=Weight("heads"),
    level=2,
)
WEIGHTINGS = (
    common.SOFTMAX,
    _SINK,
    Step("take a shifted sigmoid", "torch.sigmoid({h} - {offset})", offset=Number((4.0, 7.0))),
)


def adjust(d: Draft) -> None:
    d.then(None, common.SOFTCAP)
    d.then(None, *_BIASES)
    d.then(None, *_MASKS)
