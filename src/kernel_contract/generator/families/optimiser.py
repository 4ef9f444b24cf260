"""One step of an optimiser. Each returns the new parameter and its new state."""

from typing import Any

from kernel_contract.generator.draft import Draft
from kernel_contract.generator.step import Exact, Number, Step, Tensor

_SQUARES = Tensor(draw="torch.randn({}).abs()", domain=(0, None))
_FIRST, _SECOND, _EPS = Number((0.8, 0.9), (0, 1)), Number((0.95, 0.99), (0, 1)), Number((1e-6, 1e-8))
_MEAN = "mean = {beta1} * {mean} + (1 - {beta1}) * {h}"
_VARIANCE = "variance = {beta2} * {variance} + (1 - {beta2}) * {h}.square()"
_MOMENTS = {"mean": Tensor(), "variance": _SQUARES, "beta1": _FIRST, "beta2": _SECOND, "eps": _EPS}
_GRADIENTS = (
    Step("clip the gradient", "{h}.clamp(-{limit}, {limit})", limit=Number((0.5, 1.0))),
    Step("scale the gradient", "{h} * {factor}", factor=Tensor("1", "torch.rand({}) + 0.5")),
    Step("add the gathered gradient", "{h} + {accumulated}", accumulated=Tensor()),
    Step("mask the gradient", "torch.where({trained}, {h}, 0)", trained=Exact("torch.rand({all}) > 0.5")),
    Step("centre the gradient", "{h} - {h}.mean(-1, keepdim=True)", level=2),
    Step(
        "clip each row of the gradient by its norm",
        "{h} / ({h}.square().sum(-1, keepdim=True).sqrt() / {most}).clamp(min=1)",
        most=Number((1.0, 10.0)),
        level=2,
    ),
)


def _rule(phrase: str, *code: str, **operands: Any) -> Step:
    level = 1 + (sum(isinstance(operand, Tensor) for operand in operands.values()) > 1)
    return Step(f"take {phrase}", *code, level=level, smooth=False, **operands)


_VELOCITY = "velocity = {momentum} * {velocity} + {h}"
_RULES = (
    _rule("a step with momentum", _VELOCITY, "velocity", velocity=Tensor(), momentum=_FIRST),
    _rule("Nesterov's step", _VELOCITY, "{h} + {momentum} * velocity", velocity=Tensor(), momentum=_FIRST),
    _rule("Adagrad's step", "total = {total} + {h}.square()", "{h} / (total.sqrt() + {eps})", total=_SQUARES, eps=_EPS),
    _rule(
        "RMSprop's step", _VARIANCE, "{h} * torch.rsqrt(variance + {eps})", variance=_SQUARES, beta2=_SECOND, eps=_EPS
    ),
    _rule("Adam's step", _MEAN, _VARIANCE, "mean / (variance.sqrt() + {eps})", **_MOMENTS),
    _rule(
        "NAdam's step",
        _MEAN,
        _VARIANCE,
        "({beta1} * mean + (1 - {beta1}) * {h}) / (variance.sqrt() + {eps})",
        **_MOMENTS,
    ),
    _rule("Adam's step with atan2", _MEAN, _VARIANCE, "torch.atan2(mean, variance.sqrt() + {eps})", **_MOMENTS),
    _rule(
        "AdaBelief's step",
        _MEAN,
        _VARIANCE.replace("{h}", "({h} - mean)"),
        "mean / (variance.sqrt() + {eps})",
        **_MOMENTS,
    ),
    _rule(
        "AMSGrad's step",
        _MEAN,
        _VARIANCE,
        "peak = torch.maximum({peak}, variance)",
        "mean / (peak.sqrt() + {eps})",
        **_MOMENTS,
        peak=_SQUARES,
    ),
    _rule(
        "Adamax's step",
        _MEAN,
        "peak = torch.maximum({beta2} * {peak}, {h}.abs() + {eps})",
        "mean / peak",
        **{name: operand for name, operand in _MOMENTS.items() if name != "variance"},
        peak=_SQUARES,
    ),
    _rule(
        "ADOPT's step",
        "old = {variance}",
        "mean = {beta1} * {mean} + (1 - {beta1}) * {h} / old.sqrt().clamp(min={eps})",
        _VARIANCE.replace("{variance}", "old"),
        "mean",
        **_MOMENTS,
    ),
)
_UPDATES = (
    Step("clip the update", "{h}.clamp(-{bound}, {bound})", bound=Number((0.5, 1.0))),
    Step("normalise each row of it", "{h} * torch.rsqrt({h}.square().mean(-1, keepdim=True) + 1e-6)", level=2),
    Step("scale each row of it", "{h} * {row_rates}", row_rates=Tensor("{rows}, 1", "torch.rand({})")),
)
_RATE = Number((0.03, 0.1), passed=True)
_APPLIED = (
    Step("apply it", "{parameter} - {rate} * {h}", parameter=Tensor(), rate=_RATE),
    Step(
        "apply it with weight decay",
        "{parameter} * (1 - {rate} * {decay}) - {rate} * {h}",
        parameter=Tensor(),
        rate=_RATE,
        decay=Number((0.1, 0.5)),
    ),
)
_AFTER = (
    Step("shrink the parameter towards zero", "F.softshrink({h}, {threshold})", threshold=Number((0.05, 0.1))),
    Step("clip the parameter", "{h}.clamp(-{box}, {box})", box=Number((1.0, 2.0))),
)


def compose(d: Draft) -> None:
    d.size(rows=min(d.model.intermediate, 4096), columns=d.model.hidden)
    d.name = "grad"
    d.start("gradient", Tensor("rows, columns"))
    d.then(None, *_GRADIENTS)
    rule = d.pick(*_RULES)
    d.name = "update"
    d.take(rule)
    d.then(None, *_UPDATES)
    d.name = "moved"
    d.then(_APPLIED)
    d.then(None, *_AFTER)
    d.finish(*(d.cast(name) for name, operand in rule.operands.items() if isinstance(operand, Tensor)))
