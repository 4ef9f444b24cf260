import os
import subprocess
import sys
from pathlib import Path

import gdn_in_gluon
import pytest
import torch
from accuracy import LIMITS, errors
from cases import GATES, Case
from marks import slow

from kernel_contract import gdn_ref

SCRIPTS = Path(__file__).parents[1] / "scripts" / "gold"


def script(*arguments):
    """In a process of its own, because it patches Triton."""
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=hidden, cwd=SCRIPTS)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.cpu
@pytest.mark.parametrize("cases", [len(GATES) + 2, slow(1000)])
def test_every_member_matches_fp64_and_repeats_at_small_shapes(cases):
    lines = script("accuracy.py", "--first", str(cases), "--repeat", str(len(GATES))).splitlines()
    assert {line.split()[1] for line in lines if line.endswith("(repeats)")} == set(GATES)


@pytest.mark.cpu
@pytest.mark.parametrize("chosen", [("--first", "13", "--shard", "6/6"), slow(())])
def test_the_twins_of_the_gluon_kernels_match_fp64(chosen):
    lines = script("accuracy.py", "--twins", "--repeat", "0", *chosen).splitlines()
    assert {"gdn2", "gated_delta_rule"} <= {line.split()[1] for line in lines if " bfloat16 " in line}


@pytest.mark.cpu
def test_the_gluon_kernels_at_their_edges():
    assert "pass" in script(Path(__file__).with_name("gdn_in_gluon.py"))


@pytest.mark.cpu
@pytest.mark.slow
def test_roundings_do_not_add_up_in_the_scan_of_wide_keys():
    case = "Case('kda', shape=(1, 2048, 2, 136, 136), decay='none', normalise=True, most_beta=2)"
    found = script("-c", f"from accuracy import *; without_gpu.interpret(); print(*errors({case}, 'cpu')[0].values())")
    assert max(map(float, found.split())) < LIMITS["bfloat16"]


@pytest.mark.gpu
def test_the_compiled_gluon_kernels_at_their_edges():
    gdn_in_gluon.check("cuda")


@pytest.mark.cpu
@pytest.mark.parametrize("member", ["gated_delta_rule", slow("gdn2")])
def test_the_gluon_kernels_compile_for_hopper(member):
    lines = script("resources.py", "90", "--members", member, "--dtypes", "bfloat16").splitlines()
    assert len([line for line in lines if " hopper_" in line and ": 0 wgmma" not in line]) >= 4


@pytest.mark.cpu
@pytest.mark.parametrize(("member", "count"), [("gdn2", 4), slow("gated_delta_rule", 4), slow("ssd", 2)])
def test_the_kernels_compile_for_blackwell_tensor_cores(member, count):
    lines = script("resources.py", "100", "--members", member, "--dtypes", "bfloat16").splitlines()
    scans = [line for line in lines if "scan_kernel" in line]  # One way and both ways, and again with descriptors.
    assert len(scans) == count and not any(": 0 tcgen05" in line or " 0 tensor columns" in line for line in scans)


@pytest.mark.cpu
def test_grouped_heads_of_256_compile_to_nothing_that_ptxas_gets_wrong():
    forward = """
import resources, without_gpu, cases
without_gpu.compile_only(90, lambda kernel: print(kernel.name, *resources.faults(kernel, 90)))
case = cases.Case("gated_delta_rule", shape=(1, 512, 16, 256, 64), group=2)
with without_gpu.as_if_on_gpu():
    case.ours(case.draw("cpu")[0])
"""
    assert script("-c", forward).split() == ["factor_kernel", "pair_kernel", "scalar_scan_kernel"]


@pytest.mark.gpu
@pytest.mark.parametrize("member", ["gdn2", "gated_delta_rule"])
@pytest.mark.parametrize("shape", [(16, 200, 16, 128, 128), (1, 512, 16, 256, 192)])
def test_the_compiled_kernels_match_fp64_and_repeat(member, shape):
    found, repeats = errors(Case(member, shape=shape, decay="mixed", normalise=True, group=shape[3] // 128), "cuda")
    assert repeats and all(error < LIMITS["bfloat16"] for error in found.values()), found


@pytest.mark.parametrize("chosen", ["grouped and packed or parts", slow("not (grouped and packed or parts)")])
def test_a_users_own_script(chosen):
    interpreted = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    file = Path(__file__).with_name("gdn_as_a_user.py")
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "-k", chosen, file]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | interpreted)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr


def test_the_oracle_agrees_with_fla():
    naive = pytest.importorskip("fla.ops.gdn2.naive").naive_recurrent_gdn2
    case = Case("gdn2", "float32", (2, 150, 2, 24, 16))
    inputs, _ = case.draw("cpu")
    exact = case.token_by_token({name: x.double() for name, x in inputs.items()})
    for theirs, ours in zip(naive(**inputs, output_final_state=True), exact, strict=True):
        assert (theirs - ours).norm() < 1e-6 * ours.norm()


def test_the_oracle_agrees_with_the_closed_form_of_a_decaying_sum():
    case = Case("ssd", "float32", (1, 140, 1, 16, 16), states=False, scale=1.0)
    inputs = {name: x.double() for name, x in case.draw("cpu")[0].items()}
    q, k, v, g = (x[0, :, 0] for x in inputs.values())
    expected = (q @ k.T * (g.cumsum(0)[:, None] - g.cumsum(0)).exp()).tril() @ v
    torch.testing.assert_close(case.token_by_token(inputs)[0][0, :, 0], expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, "must be on an NVIDIA GPU"),
        ({"g": torch.zeros(1, 8, 2)}, r"g must be \[B, T, HV, K\]"),
        ({"beta": torch.zeros(1, 7, 2)}, r"beta must be \[B, T, HV\] = \[1, 8, 2\]"),
        ({"beta": None}, "beta must be a tensor"),
        ({"v": torch.zeros(1, 8, 2, 16).double()}, "v must be bfloat16, float16 or float32"),
        ({"v": torch.zeros(1, 8, 2, 16).half()}, "one dtype"),
        ({"v": torch.zeros(1, 8, 2, 257), "initial_state": None}, "from 16 to 256"),
        ({"v": torch.zeros(1, 8, 3, 16)}, "multiple of q's"),
        ({"cu_seqlens": torch.tensor([0, 3, 8])}, r"initial_state must be \[N, HV, K, V\] = \[2, 2, 16, 16\]"),
        ({"cu_seqlens": torch.tensor([0.0, 8])}, "int32 or int64"),
    ],
)
def test_unsupported_input_names_its_cause(change, cause):
    inputs, _ = Case("kda", "float32", (1, 8, 2, 16, 16)).draw("cpu")
    with pytest.raises((TypeError, ValueError), match=cause):
        gdn_ref.kda(**inputs | change)


@pytest.mark.parametrize("borders", [[1, 8], [0, 7], [0, 5, 3, 8]])
def test_borders_must_cover_the_tokens_in_order(borders, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    inputs, _ = Case("ssd", "float32", (1, 8, 2, 16, 16), states=False).draw("cpu")
    with pytest.raises(ValueError, match="cu_seqlens must rise from 0 to the number of tokens, 8"):
        gdn_ref.ssd(**inputs, cu_seqlens=torch.tensor(borders))
