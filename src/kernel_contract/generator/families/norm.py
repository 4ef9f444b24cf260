"""Norms, with the residuals, gates and activations that they are fused with."""

from kernel_contract.generator import common
from kernel_contract.generator.draft import Draft
from kernel_contract.generator.step import Number, Step, Tensor, Weight

_GROUPED = Step(
    "normalise each head",
    "heads = {h}.unflatten(-1, (-1, 64))",
    "F.layer_norm(heads, (64,), eps={eps}).flatten(-2) * {weight}",
    eps=common.EPS,
    weight=Weight(),
    level=2,
)
_DYNAMIC_TANH = Step(
    "apply a dynamic tanh",
    "{weight} * torch.tanh({steepness} * {h}) + {bias}",
    weight=Weight(),
    steepness=Number((0.5, 0.8)),
    bias=Weight(),
)
_CENTRED = Step("centre it", "{h} - {h}.mean(-1, keepdim=True)", level=2)
_MODULATED = Step(
    "modulate it for each sequence",
    "{h} * (1 + {scale}[:, None]) + {shift}[:, None]",
    scale=Tensor("batch, hidden"),
    shift=Tensor("batch, hidden"),
)
_SECOND_NORM = Step(
    "add the residual and normalise again",
    "summed = {h} + {residual}",
    "summed * torch.rsqrt(summed.square().mean(-1, keepdim=True) + {eps}) * {weight}",
    residual=Tensor(),
    eps=common.EPS,
    weight=Weight(),
    level=2,
)


def compose(d: Draft) -> None:
    modulated = d.chance.below(0.1)
    d.start("x", Tensor(d.rows("hidden", d.model.hidden, sequences=modulated)))
    d.then(
        None,
        common.ADDITIONS,
        common.LAYER_SCALE,
        common.DROPOUT_RESIDUAL,
        common.HIGHWAY,
        common.CLAMP,
        *common.GATES,
        *common.USUAL_ACTIVATIONS,
    )
    if grouped := d.chance.below(0.15):
        d.parts.terms["multiple_of"] = {"hidden": 64}
    d.then(common.RMS_NORM, _GROUPED if grouped else common.LAYER_NORM, _DYNAMIC_TANH, _CENTRED)
    if modulated:
        d.take(_MODULATED)
    d.then(None, *common.USUAL_ACTIVATIONS, common.TANH, common.SIGMOID, *common.GATES)
    d.then(None, common.RESIDUAL, common.MASKS, common.DROPOUT_RESIDUAL, common.LAYER_SCALE, _SECOND_NORM)
    d.finish()
