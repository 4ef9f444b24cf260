"""Running totals, extremes and means."""

from typing import Any

from kernel_contract.generator import common
from kernel_contract.generator.draft import Draft
from kernel_contract.generator.step import Exact, Step, Tensor

_BEFORE = (
    common.ABS,
    common.SQUARE,
    common.RELU,
    common.SIGMOID,
    common.TANH,
    common.SOFTPLUS,
    common.SOFTMAX,
    common.LOG_SOFTMAX,
    common.CLAMP,
)
_SKIPPED = Step("skip the masked values", "torch.where({real}, {h}, 0)", real=Exact("torch.rand({all}) > 0.2"))
_AFTER = (
    Step("add an offset", "{h} + {offset}", offset=Tensor("{rows}, 1")),
    Step("subtract a baseline", "{h} - {baseline}", baseline=Tensor()),
    common.LOGARITHM,
    Step("keep each row's peak", "{h}.amax(-1)", smooth=False, pointless_on="monotone"),
    common.CLAMP,
)


def _scans(axis: int) -> list[Step | tuple[Step, ...]]:
    def step(phrase: str, *code: str, level: int = 2, **traits: Any) -> Step:
        return Step(phrase, *(line.replace("AXIS", str(axis)) for line in code), level=level, **traits)

    count = "count = torch.arange(1, {h}.shape[AXIS] + 1, device={x}.device)" + "[:, None]" * (axis == 1)
    return [
        (
            step("take running totals", "{h}.cumsum(AXIS)"),
            step("take running totals from the end", "{h}.flip(AXIS).cumsum(AXIS).flip(AXIS)"),
        ),
        step("take running means", count, "{h}.cumsum(AXIS) / count"),
        step("take the running root mean square", count, "({h}.square().cumsum(AXIS) / count).sqrt()", smooth=False),
        (
            step("take the running maximum", "{h}.cummax(AXIS).values", smooth=False, makes="monotone"),
            step("take the running minimum", "{h}.cummin(AXIS).values", smooth=False, makes="monotone"),
        ),
        step("take the drop from the running maximum", "{h}.cummax(AXIS).values - {h}", smooth=False),
        step("take the running log-sum-exp", "{h}.logcumsumexp(AXIS)", level=3, smooth=False, makes="monotone"),
    ]


def compose(d: Draft) -> None:
    if over_tokens := d.chance.below(0.4):
        d.start("x", Tensor(d.rows("hidden", d.model.hidden, sequences=True)))
    else:
        length = d.chance.of((2048, 4096, 8192))
        d.size(batch=d.count_for(d.model.heads * length), heads=d.model.heads, length=length)
        d.start("x", Tensor("batch, heads, length"))
    d.then(None, Step("weight it", "{h} * {weights}", weights=Tensor(draw="torch.rand({})")))
    d.then(None, *_BEFORE)
    d.then(None, _SKIPPED)
    d.then(*_scans(1 if over_tokens else -1))
    d.then(None, *_AFTER)
    d.finish(cast=False)
