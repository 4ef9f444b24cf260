"""An activation, fused with the elementwise work around it."""

from kernel_contract.generator import common
from kernel_contract.generator.draft import Draft
from kernel_contract.generator.step import Tensor


def compose(d: Draft) -> None:
    name = d.chance.of(("hidden", "intermediate"))
    d.start("x", Tensor(d.rows(name, getattr(d.model, name))))
    d.then(None, common.ADDITIONS, common.SCALES, common.LAYER_SCALE, common.CLAMP, common.DROPOUT_RESIDUAL)
    d.then(*common.ACTIVATIONS)
    d.then(
        None,
        common.RESIDUAL,
        common.SCALES,
        common.LAYER_SCALE,
        common.MASKS,
        common.DROPOUT_RESIDUAL,
        common.CLAMP,
        common.HIGHWAY,
    )
    d.finish()
