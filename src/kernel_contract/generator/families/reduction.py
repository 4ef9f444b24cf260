"""Reductions over any axis, with the work before and after them."""

from typing import Any

from kernel_contract.generator import common
from kernel_contract.generator.draft import Draft
from kernel_contract.generator.step import Exact, Number, Step, Tensor

_MAPS = (
    common.ABS,
    common.SQUARE,
    Step("multiply it by another", "{h} * {other}", other=Tensor()),
    *common.USUAL_ACTIVATIONS,
    common.SIGMOID,
    common.TANH,
    common.SOFTPLUS,
)
_FINISHES = (
    Step("take the root of its magnitude", "{h}.abs().sqrt()", smooth=False, pointless_on="variance"),
    common.LOGARITHM,
    Step(
        "blend it with a running average",
        "torch.lerp({running}, {h}, {momentum})",
        running=Tensor(),
        momentum=Number((0.1, 0.25)),
    ),
)
_AXES = {0: "the batch", 1: "the tokens", 2: "the channels"}


def _reductions(axis: int, gives: str) -> list[Step | tuple[Step, ...]]:
    def step(phrase: str, *code: str, level: int = 1, smooth: bool = True, **operands: Any) -> Step:
        lines = (line.replace("AXIS", str(axis)) for line in code)
        return Step(f"{phrase} over {_AXES[axis]}", *lines, level=level, gives=gives, smooth=smooth, **operands)

    valid = Exact("torch.rand({all}) > 0.2")
    return [
        (step("sum", "{h}.sum(AXIS)"), step("average", "{h}.mean(AXIS)")),
        (
            step("take the largest", "{h}.amax(AXIS)", smooth=False, pointless_on="bounded"),
            step("take the least", "{h}.amin(AXIS)", smooth=False, pointless_on="bounded"),
        ),
        step("take the range", "{h}.amax(AXIS) - {h}.amin(AXIS)", smooth=False, pointless_on="bounded"),
        step("take the log-sum-exp", "{h}.logsumexp(AXIS)", level=2),
        (
            step("take the variance", "{h}.var(AXIS, correction=0)", level=2, makes="variance"),
            step("take the standard deviation", "{h}.std(AXIS, correction=0)", level=2, smooth=False),
        ),
        step("take the L2 norm", "{h}.square().sum(AXIS).sqrt()", level=2, smooth=False),
        step(
            "average the valid values",
            "torch.where({valid}, {h}, 0).sum(AXIS) / {valid}.sum(AXIS).clamp(min=1)",
            level=2,
            valid=valid,
        ),
        step("pool by attention", "({scores}.softmax(AXIS) * {h}).sum(AXIS)", level=2, scores=Tensor()),
    ]


def compose(d: Draft) -> None:
    axis, sizes = d.chance.of(list(_AXES)), d.rows("hidden", d.model.hidden, sequences=True)
    if axis == 0:
        d.size(batch=d.parts.sizes["batch"] * 16, length=d.parts.sizes["length"] // 16)
    d.start("x", Tensor(sizes))
    d.then(None, common.ADDITIONS, common.LAYER_SCALE, common.SILU_GATE, *common.NORMS)
    d.then(None, *_MAPS)
    d.then(*_reductions(axis, ", ".join(size for place, size in enumerate(sizes.split(", ")) if place != axis)))
    d.then(None, *_FINISHES)
    d.finish(cast=False)
