"""Losses over a vocabulary, and between two tensors. Each returns fp32."""

from typing import Any

from kernel_contract.generator import common
from kernel_contract.generator.draft import Draft
from kernel_contract.generator.real_models import TRANSFORMERS
from kernel_contract.generator.step import Exact, Number, Step, Tensor

_LARGEST_HEAD = 70_000_000
_TARGETS = Exact("torch.randint(vocabulary, ({rows},))")
_PICKED = "{targets}[..., None]).squeeze(-1)"
_LOG_P = "log_p = {h}.log_softmax(-1)"
_CHOSEN = "chosen = {h}.log_softmax(-1).gather(-1, " + _PICKED
_TEACHER = Tensor(draw="3 * torch.randn({})")
_OLD = Tensor("{rows}", "-10 - torch.randn({})", (-30, 0))


def _loss(phrase: str, *code: str, level: int = 2, **operands: Any) -> Step:
    return Step(f"take {phrase}", *code, gives="{rows}", level=level, **operands)


_OVER_CLASSES = (
    _loss("the cross-entropy", _LOG_P, "-log_p.gather(-1, " + _PICKED, targets=_TARGETS),
    _loss(
        "the cross-entropy with label smoothing",
        _LOG_P,
        "chosen = log_p.gather(-1, " + _PICKED,
        "-(1 - {smoothing}) * chosen - {smoothing} * log_p.mean(-1)",
        smoothing=Number((0.05, 0.1)),
        targets=_TARGETS,
    ),
    _loss(
        "the cross-entropy with a z-loss",
        "log_z = {h}.logsumexp(-1)",
        "log_z - {h}.gather(-1, " + _PICKED + " + {z_weight} * log_z.square()",
        targets=_TARGETS,
        z_weight=Number((0.01, 0.1)),
    ),
    _loss("the focal loss", _CHOSEN, "-(1 - chosen.exp()).square() * chosen", targets=_TARGETS),
    _loss("the entropy", _LOG_P, "-(log_p.exp() * log_p).sum(-1)"),
    _loss("the cross-entropy against a teacher", _LOG_P, "-({teacher}.softmax(-1) * log_p).sum(-1)", teacher=_TEACHER),
    _loss(
        "the KL divergence from a teacher",
        "log_q, log_p = {h}.log_softmax(-1), {teacher}.log_softmax(-1)",
        "(log_p.exp() * (log_p - log_q)).sum(-1)",
        teacher=_TEACHER,
        level=3,
    ),
    _loss(
        "the total variation from a teacher",
        "0.5 * ({h}.softmax(-1) - {teacher}.softmax(-1)).abs().sum(-1)",
        teacher=_TEACHER,
        level=3,
    ),
    _loss(
        "the policy gradient's loss",
        _CHOSEN,
        "-{advantages} * chosen",
        targets=_TARGETS,
        advantages=Tensor("{rows}"),
    ),
    _loss(
        "PPO's clipped loss",
        _CHOSEN,
        "ratio, advantage = (chosen - {old_log_p}).exp(), {advantages}",
        "-torch.minimum(ratio * advantage, ratio.clamp(1 - {clip}, 1 + {clip}) * advantage)",
        targets=_TARGETS,
        old_log_p=_OLD,
        advantages=Tensor("{rows}"),
        clip=Number((0.1, 0.2)),
        level=3,
    ),
    _loss(
        "the squared log-ratio to a reference policy",
        _CHOSEN,
        "0.5 * (chosen - {reference_log_p}).square()",
        targets=_TARGETS,
        reference_log_p=_OLD,
    ),
    _loss(
        "the hinge loss against the best class",
        "F.relu({h}.amax(-1) - {h}.gather(-1, " + _PICKED + " + {margin})",
        targets=_TARGETS,
        margin=Number((0.5, 1.0)),
    ),
)
_TARGET, _LABELS = Tensor(), Tensor(draw="torch.rand({})", domain=(0, 1))
_BETWEEN_ROWS = (
    _loss("the squared error", "({h} - {target}).square().mean(-1)", target=_TARGET),
    _loss("the absolute error", "({h} - {target}).abs().mean(-1)", target=_TARGET),
    _loss(
        "the Huber loss",
        'F.huber_loss({h}, {target}, reduction="none", delta={delta}).mean(-1)',
        target=_TARGET,
        delta=Number((0.5, 1.0)),
    ),
    _loss(
        "the Charbonnier loss", "(({h} - {target}).square() + {eps}).sqrt().mean(-1)", target=_TARGET, eps=common.EPS
    ),
    _loss("the binary cross-entropy", "(F.softplus({h}) - {labels} * {h}).mean(-1)", labels=_LABELS),
    _loss(
        "the Dice loss",
        "p, truth = torch.sigmoid({h}), {labels}",
        "1 - (2 * (p * truth).sum(-1) + 1) / ((p + truth).sum(-1) + 1)",
        labels=_LABELS,
    ),
    _loss(
        "the cosine similarity",
        "other = {target}",
        "({h} * other).sum(-1) * torch.rsqrt({h}.square().sum(-1) * other.square().sum(-1) + {eps})",
        target=_TARGET,
        eps=common.EPS,
    ),
    _loss(
        "the triplet loss",
        "near, far = ({h} - {positive}).square().sum(-1), ({h} - {negative}).square().sum(-1)",
        "F.relu(near - far + {margin})",
        positive=_TARGET,
        negative=_TARGET,
        margin=Number((0.2, 1.0)),
    ),
    _loss(
        "a Gaussian's negative log-likelihood",
        "log_var = {log_variance}",
        "0.5 * (log_var + ({h} - {target}).square() * torch.exp(-log_var)).mean(-1)",
        log_variance=Tensor(draw="torch.randn({}).clamp(-4, 4)", domain=(-10, 10)),
        target=_TARGET,
    ),
)
_TEMPERATURE = Step("divide by a temperature", "{h} / {temperature}", temperature=Number((0.7, 2.0), passed=True))
_IGNORED = Step("zero it at the padding", "torch.where({real}, {h}, 0)", real=Exact("torch.rand({all}) > 0.2"))
_WEIGHTED = Step("weight each token", "{h} * {weights}", weights=Tensor(draw="torch.rand({})"))
_BY_SEQUENCE = (Step("sum over each sequence", "{h}.sum(-1)"), Step("average over each sequence", "{h}.mean(-1)"))


def compose(d: Draft) -> None:
    summed, model = d.pick(False, True), d.model
    if d.pick(True, False):
        if d.pick(False, True):
            d.use(
                model := d.chance.of([each for each in TRANSFORMERS if each.hidden * each.vocabulary < _LARGEST_HEAD])
            )
            d.size(vocabulary=model.vocabulary)
            d.start("x", Tensor(d.rows("hidden", model.hidden, sequences=summed, widest=model.vocabulary)))
            d.then(None, *common.NORMS)
            d.take(common.linear("project onto the vocabulary", "vocabulary", bias=False, name="head"))
            d.parts.has_products, d.parts.allowed_ops = True, ("matmul",)
        else:
            d.start("logits", Tensor(d.rows("vocabulary", model.vocabulary, sequences=summed), "3 * torch.randn({})"))
            d.then(None, common.BIAS)
        d.then(None, common.SOFTCAP)
        if d.chance.below(0.2):
            d.take(_TEMPERATURE)
        losses = _OVER_CLASSES
    else:
        d.start("x", Tensor(d.rows("hidden", model.hidden, sequences=summed)))
        d.then(None, common.BIAS, common.LAYER_SCALE[1], common.TANH[0], *common.NORMS)
        losses = _BETWEEN_ROWS  # type: ignore[assignment]
    d.name = "loss"
    d.then(*losses)
    d.then(*[None] * (not summed), _IGNORED, _WEIGHTED)  # A plain mean of many is all but constant.
    d.then(_BY_SEQUENCE if summed else None)
    d.finish(cast=False)
