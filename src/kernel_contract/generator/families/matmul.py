"""Matrix products, with prologues and epilogues."""

from kernel_contract.generator import common
from kernel_contract.generator.draft import Draft
from kernel_contract.generator.step import Exact, Number, Size, Step, Tensor, Weight

_LOW_RANK = Step(
    "project it with a low-rank adapter",
    "low = F.linear(F.linear({h}.to({dtype}), {adapter_a}), {adapter_b})",
    "F.linear({h}.to({dtype}), {projection}).float() + {scaling} * low.float()",
    rank=Size((8, 16, 64)),
    projection=Weight("outputs, {last}", "torch.randn({}) / {last}**0.5", widened=False),
    adapter_a=Weight("rank, {last}", "torch.randn({}) / {last}**0.5", widened=False),
    adapter_b=Weight("outputs, rank", "torch.randn({}) / rank**0.5", widened=False),
    scaling=Number((0.5, 2.0)),
    makes="product",
    gives="{rows}, outputs",
    level=3,
)
_INT8_WEIGHTS = Step(
    "multiply it by int8 weights",
    "({h}.to({dtype}) @ {codes}.type_as({x}).T).float() * {scale}",
    codes=Exact("torch.randint(-127, 128, (outputs, {last}), dtype=torch.int8)"),
    scale=Tensor("outputs", "torch.rand({}) / 1024"),
    gives="{rows}, outputs",
    level=3,
    smooth=False,
    makes="product",
)
_BATCHED = Step(
    "multiply each sequence by its own matrix",
    "torch.bmm({h}.to({dtype}), {matrices}).float()",
    matrices=Tensor("batch, {last}, outputs", "torch.randn({}) / {last}**0.5", widened=False),
    gives="{rows}, outputs",
    level=3,
    makes="product",
)
_POOLS = (
    Step("keep each row's largest value", "{h}.amax(-1)", gives="{rows}", smooth=False),
    Step("sum each row", "{h}.sum(-1)", gives="{rows}", pointless_on="product"),
)


def compose(d: Draft) -> None:
    special, model = d.pick(None, _LOW_RANK, _INT8_WEIGHTS), d.model
    batched = not special and d.chance.below(0.2)
    inputs, outputs = d.chance.of([(model.hidden, model.hidden), (model.hidden, model.intermediate)])
    if batched or d.chance.below(0.3):
        inputs, outputs = (model.head_size, model.hidden) if batched else (outputs, inputs)
    d.start("x", Tensor(d.rows("inputs", inputs, sequences=batched, widest=outputs)))
    d.size(outputs=outputs)
    d.then(None, *common.NORMS, *common.USUAL_ACTIVATIONS, common.MASKS, common.SILU_GATE, common.SIGMOID_GATE)
    plain = _BATCHED if batched else common.linear("project it", "outputs", bias=d.chance.below(0.6))
    d.take(special or plain)
    d.then(None, *common.ACTIVATIONS)
    d.then(
        None,
        common.RESIDUAL,
        common.LAYER_SCALE,
        common.MASKS,
        common.DROPOUT_RESIDUAL,
        common.CLAMP,
        common.SILU_GATE,
        common.SIGMOID_GATE,
        common.SOFTMAX,
        common.LOG_SOFTMAX,
        *common.NORMS,
        *_POOLS,
    )
    d.multiplies("matmul")
    d.finish()
