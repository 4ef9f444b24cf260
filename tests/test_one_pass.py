"""The judge's own kernels give what PyTorch's operators give. Without a GPU they are interpreted."""

import os
import subprocess
import sys

import pytest
import torch

from kernel_contract.core.tensors import bits
from kernel_contract.numerics import closeness, closeness_kernel, deviation_kernel, noise, noise_kernel, tolerance
from kernel_contract.numerics.precision import Precision

ON_GPU, INTERPRETED = torch.cuda.is_available(), os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cuda" if ON_GPU else "cpu"
runs_kernels = pytest.mark.gpu if not INTERPRETED else lambda test: test
NARROW = ["float16", *["bfloat16"] * ON_GPU]  # The interpreter has no bf16.
WIDE = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@pytest.mark.skipif(ON_GPU or INTERPRETED, reason="the others run here")
def test_the_others_pass_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "-Wignore", "-m", "not gpu", __file__]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and " 4 skipped" in done.stdout, done.stdout[-3000:]


COMPILE = """
import sys, torch, without_gpu
from kernel_contract.numerics.warm_up import warm_up
without_gpu.compile_only(int(sys.argv[1]), lambda kernel: print(kernel.src.fn.__module__, kernel.metadata.target.arch))
warm_up(torch.device("cpu"), lambda: None)
"""


@pytest.mark.skipif(INTERPRETED, reason="nothing is compiled")
@pytest.mark.parametrize("capability", ["80", "90", "100"])
def test_they_compile_for_ampere_hopper_and_blackwell(capability):
    """The interpreter takes much that the compiler refuses, and no verdict on a GPU gets past these kernels."""
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", COMPILE, capability], env=hidden, capture_output=True, text=True)
    wanted = {f"{module.__name__} {capability}" for module in (closeness_kernel, deviation_kernel, noise_kernel)}
    assert done.returncode == 0 and set(done.stdout.splitlines()) == wanted, done.stderr[-3000:]


def spoilt_pairs(shape, dtypes):
    """Values and their centre: finite, then with special values in the centre, and then in both."""
    torch.manual_seed(0)
    centre = torch.randn(shape, dtype=torch.float64) * torch.randint(-140, 10, shape).double().exp2()
    values = centre * (1 + torch.randn(shape) / 100)
    for spoilt in (None, centre, values):
        for special in (0, torch.inf, torch.nan) if spoilt is not None else ():
            spoilt[torch.rand(shape) < 1e-3] = special
        yield [x.to(getattr(torch, name)) for x, name in zip((values, centre), dtypes.split(), strict=True)]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(), (3, 5), (700, 301), (2, 2**20 + 7)])
@pytest.mark.parametrize("dtypes", ["float32 float32", "float32 float64", "bfloat16 float64", "float16 float16"])
def test_the_gpu_measures_a_deviation_as_the_cpu_does(shape, dtypes):
    for pair in spoilt_pairs(shape, dtypes):
        found = [vars(tolerance.Deviation.measure(*(x.to(device) for x in pair))) for device in ("cpu", "cuda")]
        for each in found:
            each["octave_count"][0] = 0  # With padding, and never read.
        torch.testing.assert_close(*found, rtol=1e-12, atol=0)


@runs_kernels
@pytest.mark.parametrize("shape", [(), (3, 5), (7, 701), *[(700, 301), (9, 2**20 + 7)] * ON_GPU])
@pytest.mark.parametrize("dtypes", ["float32 float32", "float32 float64", f"{NARROW[-1]} float64", "float16 float16"])
def test_a_deviation(shape, dtypes):
    for pair in spoilt_pairs(shape, dtypes):
        flat, tile = [x.view(-1) for x in pair], tolerance._tile_length(pair[1])
        *wanted, counts = tolerance._in_chunks(*flat, tile)
        *found, ours = (y.cpu() for y in deviation_kernel.in_one_pass(*(x.to(DEVICE) for x in flat), tile, 256))
        torch.testing.assert_close([*found, ours[1:]], [*wanted, counts[1:]], rtol=1e-11, atol=0)


@runs_kernels
@pytest.mark.parametrize("name", ["float32", *NARROW])
@pytest.mark.parametrize("loosely", [False, True])
def test_closeness_turns_on_any_one_element(name, loosely):
    dtype, answers = getattr(torch, name), set()
    limit = (1e-4 if name == "float32" else 1e-2) if loosely else 4 * torch.finfo(dtype).eps
    plainly = closeness.allclose if loosely else closeness.within_roundings
    torch.manual_seed(0)
    centre = torch.randn(4100).to(dtype)
    odd = [0.0, -0.0, 1.0, torch.inf, -torch.inf, torch.nan]
    pairs = [torch.tensor(pair, dtype=dtype) for pair in torch.cartesian_prod(*[torch.tensor(odd)] * 2).tolist()]
    for want in centre[:8]:
        edge = (want + limit * (want.abs() + loosely)).to(dtype)
        pairs += [torch.stack([(bits(edge) + step).view(dtype), want]) for step in (-1, 0, 1)]
    for number, (got, want) in enumerate(pairs):
        values, others, at = centre.clone(), centre.clone(), (0, 4095, 4099)[number % 3]
        values[at], others[at] = got, want
        found = bool(closeness_kernel.in_one_pass(values.to(DEVICE), others.to(DEVICE), limit, loosely=loosely))
        assert found == bool(plainly(values, others, limit)), (got, want)
        answers.add(found)
    assert answers == {False, True}


@pytest.fixture
def both(monkeypatch):
    """What a use of a noisy run does to a tensor, by the kernel and by PyTorch."""

    def both(use, x, run=0, **options):
        found = []
        for by_kernel in (True, False):
            monkeypatch.setattr(noise, "_has_kernel", lambda tensor, by_kernel=by_kernel: by_kernel)
            made = noise.Noise(Precision(torch.float32, allow_tf32=True), x.device, run, **options)
            found.append(use(made, x.clone()))
        return found

    return both


def drawn(dtype):
    torch.manual_seed(0)
    x = torch.randn(20_000, dtype=dtype, device=DEVICE)
    x[:5] = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan])
    return x


@runs_kernels
@WIDE
@pytest.mark.parametrize("absolute", [0.0, 1e-3, "each"])
def test_a_jitter_has_the_same_size_a_random_sign_and_a_mirror_image(both, dtype, absolute):
    x = drawn(dtype)
    absolute = torch.rand_like(x) / 1000 if absolute == "each" else absolute
    ours, theirs = both(lambda made, x: made.jitter(x, 1e-3, absolute), x)
    mirrored, _ = both(lambda made, x: made.jitter(x, 1e-3, absolute), x, run=1)
    second, _ = both(lambda made, x: made.jitter(x.clone(), 1e-3) is None or made.jittered(x, 1e-3), x)
    torch.testing.assert_close(ours[2:5], theirs[2:5], equal_nan=True)
    torch.testing.assert_close((ours - x).abs(), (theirs - x).abs(), equal_nan=True, rtol=1e-3, atol=0)
    torch.testing.assert_close(ours - x, x - mirrored, equal_nan=True, rtol=1e-3, atol=0)
    signs, later = (((y - x) * x)[5:].sign() for y in (ours, second))
    for products in (signs, signs * later, *(signs[lag:] * signs[:-lag] for lag in (1, 2, 32, 2048))):
        assert abs(products.mean()) < 0.03


@runs_kernels
@WIDE
def test_the_noise_of_tf32_and_of_equal_terms(both, dtype):
    x = drawn(dtype)
    ours, theirs = both(noise.Noise._as_tf32, x, truncate=True)
    torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=2e-7, atol=0)
    ours, theirs = both(lambda made, x: made._lean(x, 1e-3) or x, x)
    torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=2e-7, atol=0)
    ours, theirs = ((1 - y / x)[5:].sort().values for y in both(noise.Noise._as_tf32, x))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=float(theirs.max()) / 50)
