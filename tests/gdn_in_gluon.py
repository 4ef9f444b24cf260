"""The edges of gdn_ref's Gluon kernels. As a script it interprets them, which patches Triton."""

from contextlib import nullcontext
from unittest.mock import patch

import torch
import without_gpu
from accuracy import LIMITS, errors
from cases import Case, results

from kernel_contract import gdn_ref
from kernel_contract.gdn_ref import configs, geometry, members

LIMIT = LIMITS["bfloat16"]


def assert_within(limit, case, device):
    found, _ = errors(case, device, twice=False)
    assert all(error < limit for error in found.values()), found


def rings_wrap_around(device):
    """More chunks than stages, three blocks of values, and an empty sequence."""
    assert_within(LIMIT, Case("gated_delta_rule", shape=(1, 270, 1, 72, 136), borders=(0, 0, 260, 270)), device)
    assert_within(LIMIT, Case("kda", shape=(1, 140, 1, 72, 136), decay="steep", borders=(0, 0, 130, 140)), device)


def parts_keep_their_history(device):
    """With one head, all of the decay's gradient can be near 0. That is why so small a call is usually in fp32."""
    with patch.object(geometry, "_FEWEST_CHUNKS_IN_A_PART", 1):
        assert_within(LIMIT, Case("gated_delta_rule", shape=(1, 200, 6, 64, 16)), device)


def an_inverse_beyond_fp16_stays_finite(device):
    """The state grows a billion times in one chunk, which magnifies every rounding."""
    assert_within(0.1, Case("kda", shape=(1, 64, 1, 64, 64), key_length=4.5), device)


def roundings_do_not_add_up_over_a_repeated_token(device):
    """The output is a small difference of large terms. T in bf16 would not meet this limit."""
    for member, keys in (("gated_delta_rule", 128), ("kda", 96), ("gated_delta_rule", 136)):
        case = Case(member, shape=(1, 64, 1, keys, 16), decay="none", normalise=True)
        inputs = {name: torch.ones_like(x) for name, x in case.draw(device)[0].items()}
        inputs["g"], inputs["beta"] = 0 * inputs["g"], 1.46 * inputs["beta"]
        exact = case.token_by_token({name: x.double() for name, x in inputs.items()})[0]
        assert (case.ours(inputs)[0] - exact).norm() < 0.05 * exact.norm()


def an_unaligned_input_gives_the_same_bits(device):
    case = Case("gdn2", shape=(1, 20, 1, 64, 16))
    inputs, cotangents = case.draw(device)

    def shifted(x):
        return x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)

    moved = results(case.ours, {name: shifted(x) for name, x in inputs.items()}, [*map(shifted, cotangents)])
    assert all(map(torch.equal, moved.values(), results(case.ours, inputs, cotangents).values()))


def prefill_and_then_decoding_is_one_long_call(device):
    for member in ("kda", "gated_delta_rule"):
        case = Case(member, shape=(1, 70, 2, 96, 40), group=2, normalise=True, most_beta=2)
        inputs, _ = case.draw(device)
        wanted = case.token_by_token({name: x.double() for name, x in inputs.items()})
        state, outputs = inputs.pop("initial_state"), []
        for kind, steps in (
            ("chunk", slice(66)),
            ("fused_recurrent", slice(66, 67)),
            ("fused_recurrent", slice(67, 70)),
        ):
            out, state = getattr(gdn_ref, f"{kind}_{member}")(
                **{name: x[:, steps] for name, x in inputs.items()},
                initial_state=state,
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
            )
            outputs.append(out)
        pairs = (torch.cat(outputs[1:], 1), wanted[0][:, 66:]), (state, wanted[1])
        assert all((ours - exact).norm() < LIMIT * exact.norm() for ours, exact in pairs)


def the_operator_declares_what_it_keeps(device):
    """torch.compile relies on these shapes."""
    for member in ("kda", "gated_delta_rule"):
        inputs, _ = Case(member, shape=(1, 20, 1, 64, 16)).draw(device)
        tensors = map(inputs.get, ("q", "k", "v", "g", "beta", "w", "initial_state", "cu_seqlens"))
        arguments = *tensors, 0.5, False, True, False
        torch.library.opcheck(torch.ops.gdn_ref.forward, arguments, test_utils="test_faketensor")


def odd_sizes_are_padded_in_one_graph(device):
    case = Case("kda", shape=(1, 20, 1, 67, 17))
    assert_within(LIMIT, case, device)
    inputs, cotangents = case.draw(device)
    with patch.object(members, "check_tensors", lambda *_: None):  # It would refuse bf16 on a CPU.
        compiled = results(torch.compile(case.ours, fullgraph=True, backend="aot_eager"), inputs, cotangents)
        assert all(map(torch.equal, compiled.values(), results(case.ours, inputs, cotangents).values()))


def check(device):
    faked = without_gpu.as_if_on_gpu() if device == "cpu" else nullcontext()
    with patch.object(configs, "_SLOTS_TO_FILL_A_GPU", 0):  # Or so few slots would be worked in fp32.
        rings_wrap_around(device)
        parts_keep_their_history(device)
        an_inverse_beyond_fp16_stays_finite(device)
        the_operator_declares_what_it_keeps(device)
        odd_sizes_are_padded_in_one_graph(device)
        with faked:
            roundings_do_not_add_up_over_a_repeated_token(device)
            an_unaligned_input_gives_the_same_bits(device)
            prefill_and_then_decoding_is_one_long_call(device)


if __name__ == "__main__":
    launches = without_gpu.interpret()
    check("cpu")
    assert not launches.out_of_bounds
    assert {"hopper_scan_kernel", "hopper_decode_kernel"} <= {kernel.name for kernel in launches.kernels}
    print("pass")
