"""Gated activations, alone or with the projections around them."""

from kernel_contract.generator import common
from kernel_contract.generator.draft import Draft
from kernel_contract.generator.step import Step, Tensor

_GATES = {
    "SwiGLU": "F.silu(gate)",
    "GeGLU": 'F.gelu(gate, approximate="tanh")',
    "ReGLU": "F.relu(gate)",
    "GLU": "torch.sigmoid(gate)",
    "a squared-ReLU gate": "F.relu(gate).square()",
    "a Mish gate": "F.mish(gate)",
}
_VALUES = {"": "up", " with a clipped value": "up.clamp(-7, 7)", " with a squashed value": "torch.tanh(up)"}
_SPLITS = {
    " to the two halves": "gate, up = {h}.chunk(2, dim=-1)",
    " to alternating channels": "gate, up = {h}[..., 0::2], {h}[..., 1::2]",
}


def compose(d: Draft) -> None:
    gate, value = d.pick(*_GATES), d.pick(*_VALUES)
    d.size(intermediate=d.model.intermediate, hidden=d.model.hidden)
    if projects := d.pick(False, True):
        d.start("x", Tensor(d.rows("hidden", d.model.hidden, widest=2 * d.model.intermediate)))
        d.then(None, *common.NORMS)
        d.take(common.linear("project it", "2 * intermediate", bias=d.chance.below(0.3), name="gate_up"))
    else:
        rows = d.rows("intermediate", d.model.intermediate, widest=2 * d.model.intermediate)
        d.start("x", Tensor(rows.replace("intermediate", "2 * intermediate")))
        d.then(None, common.BIAS)
    where = d.chance.of(list(_SPLITS))
    product = f"{_GATES[gate]} * {_VALUES[value]}"
    d.take(Step(f"apply {gate}{value}{where}", _SPLITS[where], product, gives="{rows}, intermediate"))
    d.then(None, common.SCALES, common.MASKS, *common.NORMS)
    if projects_back := d.pick(False, True):
        d.take(common.linear("project it down", "hidden", bias=d.chance.below(0.3), name="down"))
        d.then(common.RESIDUAL, common.LAYER_SCALE)
    if projects or projects_back:
        d.multiplies("matmul")
    d.finish()
