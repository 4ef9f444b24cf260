"""Gathers of rows, with what is done to them on the way."""

from typing import Any

from kernel_contract.generator import common
from kernel_contract.generator.draft import Draft
from kernel_contract.generator.step import Exact, Size, Step, Tensor, Weight

_IDS = Exact("torch.randint(entries, (batch, length))")
_BAGS = Exact("torch.randint(entries, (batch, length, choices))")
_CHOICES = Size((2, 4, 8))


def _gather(phrase: str, *code: str, level: int = 1, **operands: Any) -> Step:
    return Step(phrase, *code, level=level, gives="batch, length, hidden", smooth=False, **operands)


_GATHERS = (
    (
        _gather("look tokens up", "table[{ids}].float()", ids=_IDS),
        _gather("look tokens up and scale them", "table[{ids}].float() * table.shape[1] ** 0.5", ids=_IDS),
    ),
    _gather(
        "look tokens up, with zeros for -1",
        "torch.where({ids}[..., None] >= 0, table[{ids}.clamp(min=0)].float(), 0)",
        ids=Exact("torch.randint(-1, entries, (batch, length))"),
    ),
    _gather(
        "add the embeddings of tokens and of their segments",
        "table[{ids}].float() + {segment_table}[{segments}].float()",
        ids=_IDS,
        kinds=Size((2, 16)),
        segment_table=Weight("kinds, hidden", widened=False),
        segments=Exact("torch.randint(kinds, (batch, length))"),
    ),
    _gather(
        "look tokens up, each row with its own scale",
        "table[{ids}].float() * {row_scales}[{ids}].float()[..., None]",
        ids=_IDS,
        row_scales=Tensor("entries", "torch.rand({})", widened=False),
    ),
    (
        _gather("sum each bag of rows", "table[{bags}].float().sum(-2)", choices=_CHOICES, bags=_BAGS, level=2),
        _gather("average each bag of rows", "table[{bags}].float().mean(-2)", choices=_CHOICES, bags=_BAGS, level=2),
    ),
    _gather("take the largest in each bag", "table[{bags}].float().amax(-2)", choices=_CHOICES, bags=_BAGS, level=2),
    _gather(
        "combine the chosen experts' rows",
        "(table[{chosen}].float() * {routing}[..., None]).sum(-2)",
        choices=_CHOICES,
        chosen=_BAGS,
        routing=Tensor("batch, length, choices", "torch.rand({})"),
        level=2,
    ),
    _gather(
        "combine the chosen experts' rows by a softmax",
        "(table[{chosen}].float() * {routing}.softmax(-1)[..., None]).sum(-2)",
        choices=_CHOICES,
        chosen=_BAGS,
        routing=Tensor("batch, length, choices"),
        level=2,
    ),
)
_POSITIONS = Step("add position embeddings", "{h} + {positions}", positions=Weight("length, hidden"))
_SCORED = Step("score each against a query", "({h} * {query}).sum(-1)", query=Tensor(), level=2)


def compose(d: Draft) -> None:
    d.rows("hidden", d.model.hidden, sequences=True, widest=4 * d.model.hidden)
    d.size(entries=min(d.model.vocabulary, 4 * d.count_for(4 * d.model.hidden)))
    d.start("table", Tensor("entries, hidden"))
    d.then(*_GATHERS)
    d.then(None, (_POSITIONS, common.RESIDUAL), common.LAYER_SCALE)
    d.then(None, *common.NORMS)
    d.then(None, common.RELU, common.GELU, common.TANH, common.SILU_GATE, common.SIGMOID_GATE)
    d.then(None, common.MASKS, _SCORED)
    d.finish()
