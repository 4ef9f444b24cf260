"""What a task asks for, counted from one run of its reference: its work, and the least that any kernel must do."""

from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernel_contract.core.calls import run_model
from kernel_contract.core.held import held_tensors
from kernel_contract.core.probe import Probe, Shape
from kernel_contract.core.tensors import leaves
from kernel_contract.core.work import Work
from kernel_contract.judge.case import Case
from kernel_contract.judge.oracle import Oracle
from kernel_contract.tasks.task import Task
from kernel_contract.work import costs
from kernel_contract.work.account import Account
from kernel_contract.work.ledger import Ledger

_MOST_SAMPLED_PRODUCTS, _SAMPLE = 16, 1 << 16


@dataclass(frozen=True)
class Demand:
    work: Work
    nbytes: float  # Read and written once.
    flops: float  # In products, without the terms that a mask or a zero makes needless.


def _kept(x: torch.Tensor) -> float:
    """The share of its elements that are not zero."""
    if x.layout != torch.strided or not x.numel():
        return 1.0
    at = tuple(torch.randint(size, (_SAMPLE,), device=x.device) for size in x.shape)
    return float((x[at].float() != 0).float().mean())


class _Watch(TorchDispatchMode):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self._ledger, self._products = ledger, 0
        self.density = 1.0  # Of the sparsest product.
        self.unmasked: dict[int, float] = {}  # By the size of the tensor that is masked.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._ledger.operator(func, args, kwargs or {})
        name, kept = costs.name_of(func), None
        if name == "masked_fill":
            kept = 1 - _kept(args[1])
        elif name == "where" and len(args) == 3 and 1 in (args[1].numel(), args[2].numel()):
            kept = _kept(args[0]) if args[2].numel() == 1 else 1 - _kept(args[0])
        elif name in ("tril", "triu") and result.is_floating_point():
            kept = _kept(result)
        elif "attention" in name and any(each is True for each in (*args, *(kwargs or {}).values())):
            self.density = min(self.density, 0.5)  # It may be causal.
        elif costs.kind_of(name) == "matmul" and self._products < _MOST_SAMPLED_PRODUCTS:
            self._products += 1
            operands = [x for x in args if isinstance(x, torch.Tensor)][-2:]
            self.density = min(self.density, torch.tensor([_kept(x) for x in operands]).prod().item())
        if kept is not None:
            self.unmasked[result.numel()] = min(self.unmasked.get(result.numel(), 1), kept)
            self.density = min(self.density, kept)
        return result


_known: WeakKeyDictionary[Task, dict[Probe, Demand]] = WeakKeyDictionary()


def least_demand(oracle: Oracle, shape: Shape) -> Demand:
    """A loop over thousands of tokens takes seconds to count. Its work grows at least as its tensors do."""
    if oracle.reference(Probe(shape)).in_pieces:
        modest = oracle.task.modest
        small, large = (_moved(oracle.case(Probe(each, "own", default_flags=True))) for each in (modest, shape))
        if small < large:
            counted = demand(oracle, Probe(modest))
            return replace(counted, nbytes=counted.nbytes * large / small, flops=counted.flops * large / small)
    return demand(oracle, Probe(shape))


def _moved(case: Case) -> int:
    return sum(x.nbytes for x in leaves([case.given.inputs, case.given.cotangents, case.expected]))


def demand(oracle: Oracle, probe: Probe) -> Demand:
    """On the task's own inputs, at this probe's shape and with its backward."""
    probe, known = Probe(probe.shape, "own", backward=probe.backward), _known.setdefault(oracle.task, {})
    if probe not in known:
        ledger = Ledger(oracle.task.free, watch=False)
        try:
            known[probe] = _counted(oracle.task, oracle.case(probe), ledger)
        finally:
            ledger.given.clear()  # A ledger is freed only by the garbage collector.
    return known[probe]


def _counted(task: Task, case: Case, ledger: Ledger) -> Demand:
    with case.reference.prepared(case.given) as given:
        ledger.give([given.inputs, given.cotangents, dict(held_tensors(case.reference.model))])
        with _Watch(ledger) as watch:
            results = run_model(case.reference.model, given.inputs, given.cotangents, given.script).tensors
        account = Account(ledger, ledger.current(results))
    read = sum(
        account.taken[version] * x.element_size() * watch.unmasked.get(x.numel(), 1)
        for version, x in ledger.given
        if version not in account.changed
    )
    fresh = (y for place, y in enumerate(results) if place not in task.study.shared)
    multiply_adds = sum({id(v.cost): v.cost.multiply_adds for v in ledger.versions if v.cost}.values())
    return Demand(account.work(), read + sum(y.nbytes for y in fresh), 2 * multiply_adds * watch.density)
