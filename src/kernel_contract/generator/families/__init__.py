"""The families, one to a file. Each composes a draft.

None has a loop, a decaying state or attention with linear scores: those belong to the held-out gold family.
"""

from collections.abc import Callable

from kernel_contract.generator.draft import Draft
from kernel_contract.generator.families import (
    activation,
    attention,
    convolution,
    embedding,
    gated_mlp,
    loss,
    matmul,
    norm,
    optimiser,
    quantisation,
    reduction,
    scan,
    softmax,
)

_MODULES = (activation, attention, convolution, embedding, gated_mlp, loss, matmul, norm)
FAMILIES: dict[str, Callable[[Draft], None]] = {
    module.__name__.rpartition(".")[2]: module.compose
    for module in (*_MODULES, optimiser, quantisation, reduction, scan, softmax)
}
