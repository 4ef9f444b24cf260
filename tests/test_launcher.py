"""The one launcher passes a kernel the same bits as Triton's own."""

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia import driver
from triton.runtime import build

from kernel_contract.runner import launcher

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not hasattr(driver, "make_launcher"), reason="this Triton has one launcher by itself"),
]


@pytest.fixture
def echo(monkeypatch):
    active = triton.runtime.driver.active
    monkeypatch.setattr(active, "launcher_cls", active.launcher_cls)
    monkeypatch.setattr(build, "_build", build._build)
    launcher.install(active)

    @triton.jit
    def kernel(count, SKIPPED: tl.constexpr, scale, y, large, flag, nothing, fine: tl.float64):
        values = (count, scale, large, flag, fine)
        for place in tl.static_range(5):
            tl.store(y + place, tl.cast(values[place], tl.float64))

    return kernel


@pytest.mark.parametrize(("count", "scale", "large"), [(-7, 0.1, -(2**40)), (1, -2.5, 2**63), (16, 1e300, 3)])
@pytest.mark.parametrize("pinned", [False, True])
def test_arguments_of_each_kind_arrive(echo, count, scale, large, pinned):
    y = torch.zeros(5, dtype=torch.float64)
    y = y.pin_memory() if pinned else y.cuda()
    compiled = echo[(1,)](count, "text", scale, y, large, True, None, 0.1)
    torch.cuda.synchronize()
    assert y.tolist() == [count, torch.tensor(scale, dtype=torch.float64).float().item(), large, 1, 0.1]
    assert ("_own" in vars(compiled.run)) == (pinned or scale > 1e38)


def test_a_tensor_on_the_host_is_refused_in_tritons_words(echo):
    with pytest.raises(ValueError, match="cpu tensor"):
        echo[(1,)](2, "text", 0.1, torch.zeros(5, dtype=torch.float64), 3, True, None, 0.1)
