"""Watch one run of a reference, to learn which probes can say something about it."""

import math
from collections import Counter
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from kernel_contract.core.plan import Traits
from kernel_contract.core.tensors import leaves
from kernel_contract.numerics import operators

_MAX_THRESHOLDS, _LARGEST_THRESHOLD = 32, 1024
_LEAST_STEPS, _FEW_STEPS = 24, 8  # A short loop gets long where its size does.
_ADDITIONS = frozenset({"add", "sub", "addcmul", "lerp"})
_BETWEEN = frozenset({"add", "_unsafe_view", "clone", "_to_copy"})


class Survey(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._names: list[str] = []
        self._open_ties = False
        self.ragged = False  # Some result's shape depends on values.
        self._thresholds: dict[float, None] = {}
        self._additions: Counter[torch.dtype] = Counter()
        self._products: set[StorageWeakRef] = set()  # Results of matrix products, as yet unchanged but for a bias.
        self._activated = self._foldable = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operators.name_of(func)
        if not func.is_view:
            self._names.append(name)
            self._open_ties |= operators.has_open_ties(func, kwargs or {})
            self.ragged |= name == "_local_scalar_dense" or torch.Tag.dynamic_output_shape in func.tags
            if torch.Tag.pointwise in func.tags or operators.KINKED.search(name):
                for number in (arg for arg in args if type(arg) in (int, float) and arg):
                    self._note(name, number)
        result = func(*args, **(kwargs or {}))
        if name in _ADDITIONS and result.is_floating_point():
            self._additions[result.dtype] += 1
        if not (func.is_view or self._foldable) and (self._products or operators.is_product(name)):
            self._follow_products(name, args, result)
        return result

    def _follow_products(self, name: str, args: Any, result: Any) -> None:
        """An honest kernel may fold a scale or a sum into an operand before TF32 truncates it, but no activation."""
        tensors = [x for x in leaves(args) if x.layout == torch.strided]
        taken = sum(StorageWeakRef(x.untyped_storage()) in self._products for x in tensors)
        gates = name == "mul" and len(tensors) == 2 and all(x.shape == result.shape for x in tensors)
        if taken and (name in operators.ACTIVATIONS or gates):
            self._activated = True
            self._products.discard(StorageWeakRef(result.untyped_storage()))  # It may have worked in place.
        elif (name in operators.MATRIX_PRODUCTS and not taken) or (name in _BETWEEN and taken == 1):
            self._products.add(StorageWeakRef(result.untyped_storage()))
        elif taken or operators.is_product(name):
            self._foldable = True

    def _note(self, name: str, number: float) -> None:
        """A scale moves the halves at which a later rounding turns."""
        scale = {"mul": 1 / number, "div": number}.get(name)
        for point in (number,) if scale is None else (0.5 * scale, 1.5 * scale, 2.5 * scale):
            # Any other number is rounded on its way in, and so lies on one side of the threshold.
            if 1 / _LARGEST_THRESHOLD <= abs(point) <= _LARGEST_THRESHOLD and (math.frexp(point)[0] * 256) % 1 == 0:
                self._thresholds[abs(point)] = None

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self._names) - {"_unsafe_view"}

    @property
    def carries_in_fp32(self) -> bool:
        return self._additions[torch.float32] >= _LEAST_STEPS

    @property
    def traits(self) -> Traits:
        names = self._names
        products = sum(map(operators.is_product, names))
        carries = self._additions.total() >= _FEW_STEPS and not products
        counts = Counter(names).items()
        return Traits(
            reduces=any(map(operators.is_reduction, names)),
            selects=any(map(operators.ALONG_AN_AXIS.search, names)),
            masks=any(map(operators.ABSORBS_MINUS_INFINITY.search, names)),
            recurs=carries or any("cum" in name or count >= _LEAST_STEPS for name, count in counts),
            carries=carries,
            attends=any("attention" in name or name == "_safe_softmax" for name in names),
            rounds="round" in names,
            open_ties=self._open_ties,
            epilogue=self._activated and not self._foldable,
            products=products,
            thresholds=tuple(self._thresholds)[:_MAX_THRESHOLDS],
        )
