"""The twelve gates. A gate declares probes and judges observations; it runs nothing and knows no task by name."""

from kernel_contract.gates.base import Gate
from kernel_contract.gates.computation import Gradients, InputVariation, Shapes
from kernel_contract.gates.exceptional import NonFinite, Subnormals
from kernel_contract.gates.order import Determinism, OrderDependentInputs, ReductionOrder
from kernel_contract.gates.precision import Accumulation, PrecisionRegime
from kernel_contract.gates.resources import Residency, Resources

GATES: tuple[Gate, ...] = (
    InputVariation(),
    Gradients(),
    Shapes(),
    ReductionOrder(),
    Determinism(),
    OrderDependentInputs(),
    PrecisionRegime(),
    Accumulation(),
    NonFinite(),
    Subnormals(),
    Residency(),
    Resources(),
)
