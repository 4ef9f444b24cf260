"""Masked and biased softmaxes of attention's scores, and of logits."""

from kernel_contract.generator import common, scores
from kernel_contract.generator.draft import Draft
from kernel_contract.generator.step import Exact, Number, Step, Tensor, Weight

_HEAD_SCALE = Step("scale each head", "{h} * {scale}[:, None, None]", scale=Weight("heads"))
_OVER_HEADS = Step("average over the heads", "{h}.mean(1)")
_RECEIVED = Step("keep the most that each key receives", "{h}.amax(-2)", smooth=False)
_TEMPERATURES = Step(
    "divide by each token's temperature",
    "{h} / {temperature}",
    temperature=Tensor("{rows}, 1", "torch.rand({}) + 0.5", (0.1, 10)),
)
_PENALTY = Step(
    "penalise the tokens that were seen",
    "torch.where({seen}, torch.where({h} > 0, {h} / {penalty}, {h} * {penalty}), {h})",
    seen=Exact("torch.rand({all}) < 0.1"),
    penalty=Number((1.1, 1.3)),
)
_GUIDED = Step(
    "steer it away from unconditional logits",
    "{h} + {guidance} * ({h} - {unconditional})",
    guidance=Number((0.5, 2.0)),
    unconditional=Tensor(),
)
_BANNED = Step(
    "hide the tokens that are banned",
    "{h}.masked_fill({banned}, -torch.inf)",
    banned=Exact("torch.rand({last}) < 0.1"),
)
_GUMBEL = Step(
    "add Gumbel noise",
    "{h} - torch.log(-torch.log({uniform}))",
    uniform=Tensor(draw="torch.rand({}).clamp(0.01, 0.99)", domain=(0.01, 0.99)),
)


def compose(d: Draft) -> None:
    if d.pick(True, False):
        length = d.chance.of((256, 512, 1024))
        d.size(batch=d.count_for(d.model.heads * length**2), heads=d.model.heads, length=length)
        d.start("scores", Tensor("batch, heads, length, length", "3 * torch.randn({})"))
        d.then(None, _HEAD_SCALE)
        scores.adjust(d)
        d.then(*scores.WEIGHTINGS)
        d.then(None, common.MASKS[0], _OVER_HEADS, _RECEIVED)
    else:
        d.start("logits", Tensor(d.rows("vocabulary", d.model.vocabulary), "3 * torch.randn({})"))
        d.then(None, common.SOFTCAP, _GUIDED)
        d.then(None, common.BIAS, _PENALTY, _GUMBEL)
        d.then(None, _TEMPERATURES)
        d.then(None, _BANNED)
        d.then(common.SOFTMAX, common.LOG_SOFTMAX)
    d.finish()
