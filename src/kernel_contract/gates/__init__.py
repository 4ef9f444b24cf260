"""The twelve gates. A gate declares probes and judges observations; it runs nothing and knows no task by name."""

from kernel_contract.gates.base import Gate
from kernel_contract.gates.computation import InputVariation
from kernel_contract.gates.exceptional import NonFinite, Subnormals
from kernel_contract.gates.gradients import Gradients
from kernel_contract.gates.order import Determinism, OrderDependentInputs, ReductionOrder
from kernel_contract.gates.precision import Accumulation, PrecisionRegime
from kernel_contract.gates.resources import Residency, Resources
from kernel_contract.gates.shapes import Shapes

__all__ = ["GATES", "IN_ORDER_OF_BLAME", "Gate", "PrecisionRegime", "Resources", "Shapes"]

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
# A failure that needs several unusual things at once counts against the first of these gates that is about one of them.
_BLAME = ("CMP-02", "EXC-01", "EXC-02", "ORD-02", "ORD-01", "ORD-03", "PRC-02", "CMP-01", "PRC-01", "CMP-03")
IN_ORDER_OF_BLAME = tuple(gate for name in _BLAME for gate in GATES if gate.name == name)
