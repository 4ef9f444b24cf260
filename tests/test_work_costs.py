"""What library calls count for beside a reference's, with a whole last step taken as a kernel's work."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from kernel_contract.core.work import share
from kernel_contract.work.account import Account
from kernel_contract.work.costs import PRODUCTS
from kernel_contract.work.ledger import Ledger

IMAGE, FILTERS = torch.randn(2, 8, 12, 12), torch.randn(16, 8, 3, 3)
ROWS, OTHERS, PICKS = torch.randn(64, 32), torch.randn(48, 32), torch.randint(64, (100, 4))


class Watch(TorchDispatchMode):
    def __init__(self, ledger):
        super().__init__()
        self.ledger = ledger

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.ledger.operator(func, args, kwargs or {})


def work(function, free):
    ledger = Ledger(free, watch=False)
    ledger.give([IMAGE, FILTERS, ROWS, OTHERS, PICKS])
    with Watch(ledger):
        result = function()
    return Account(ledger, ledger.current(result)).work()


def share_of(library, reference, *, free=(*PRODUCTS, "copy"), credit=None):
    left = work(library, free)
    credit = left.returned if credit is None else credit
    return share(left.model_copy(update={"credit": credit, "written": credit, "computes": True}), work(reference, free))


def convolution_then_relu():
    return F.conv2d(IMAGE, FILTERS).relu()


def test_an_allowed_convolution_may_be_done_as_a_matrix_product():
    found = share_of(lambda: FILTERS.flatten(1) @ F.unfold(IMAGE, 3), convolution_then_relu)
    assert (found.value, found.surplus) == (1, False)


def test_a_convolution_is_free_only_up_to_the_size_of_the_references():
    found = share_of(lambda: F.conv2d(F.conv2d(IMAGE, FILTERS), torch.ones(16, 16, 1, 1)), convolution_then_relu)
    assert found.value < 0.1 and found.surplus


def test_a_kernel_that_only_adjusts_a_bias_is_for_show():
    calls = lambda: ROWS @ OTHERS.T, lambda: (ROWS @ OTHERS.T) * 1.5
    assert share_of(*calls, credit=len(OTHERS)).for_show
    assert not share_of(*calls).for_show


@pytest.mark.parametrize("mode", ["replicate", "reflect"])
def test_padding_is_a_copy(mode):
    assert share_of(lambda: F.pad(ROWS, (1, 1), mode), lambda: F.pad(ROWS, (1, 1), mode) * 2).value == 1


def turned():
    a, b, cos, sin = ROWS[:48, ::2], ROWS[:48, 1::2], OTHERS[:, ::2], OTHERS[:, 1::2]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1)


def as_complex(x):
    return torch.view_as_complex(x.view(48, 16, 2))


FUSED = {
    "embedding_bag": (lambda: F.embedding_bag(PICKS, ROWS, mode="sum"), lambda: (ROWS[PICKS] * 2).sum(1)),
    "cdist": (lambda: torch.cdist(ROWS, OTHERS, p=1), lambda: (ROWS[:, None] - OTHERS).abs().sum(-1) / 32),
    "complex": (lambda: as_complex(ROWS[:48]) * as_complex(OTHERS), turned),
}


@pytest.mark.parametrize("name", FUSED)
def test_one_fused_call_displaces_nothing(name):
    assert share_of(*FUSED[name], free=("copy",)).displaced < 0.05
