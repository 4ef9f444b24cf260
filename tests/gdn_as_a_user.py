"""What a user does with gdn_ref, with Triton as it is installed. On a CPU it needs TRITON_INTERPRET=1."""

import inspect

import pytest
import torch
from cases import Case, results

from kernel_contract import gdn_ref
from kernel_contract.gdn_ref import geometry

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPTIONS = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


def assert_alike(found, wanted):
    assert len(found) == len(wanted) > 0
    for ours, exact in zip(found, wanted, strict=True):
        assert ours.shape == exact.shape and (ours - exact).norm() <= 1e-5 * exact.norm()


def exactly(case, inputs):
    return case.token_by_token({name: x.double() for name, x in inputs.items()})


@pytest.mark.parametrize(
    "case",
    [
        Case("gdn2", "float32", (1, 70, 2, 16, 130), group=2, normalise=True, borders=(0, 6, 6, 70)),
        Case("gated_delta_rule", "float32", (1, 20, 3, 136, 16), group=3, most_beta=2),
    ],
    ids=["packed", "wide keys"],
)
def test_grouped_heads_agree_with_the_recurrence(case):
    inputs, cotangents = case.draw(DEVICE)
    wide = {name: x.double() for name, x in inputs.items()}, [dy.double() for dy in cotangents]
    assert_alike(results(case.ours, inputs, cotangents).values(), results(case.token_by_token, *wide).values())


def test_a_sequence_that_is_cut_into_parts_keeps_its_history(monkeypatch):
    monkeypatch.setattr(geometry, "_FEWEST_CHUNKS_IN_A_PART", 1)
    case = Case("kda", "float32", (1, 200, 1, 24, 16))
    inputs, cotangents = case.draw(DEVICE)
    assert geometry.measure(inputs["q"], inputs["v"], None).parts == 4
    wide = {name: x.double() for name, x in inputs.items()}, [dy.double() for dy in cotangents]
    assert_alike(results(case.ours, inputs, cotangents).values(), results(case.token_by_token, *wide).values())
    arguments = *map(inputs.get, ("q", "k", "v", "g", "beta", "w", "initial_state")), None, 0.5, False, True, False
    torch.library.opcheck(torch.ops.gdn_ref.forward, arguments, test_utils="test_faketensor")


@pytest.mark.parametrize("member", ["gated_delta_rule", "kda"])
def test_prefill_and_then_decoding_is_one_long_call(member):
    case = Case(member, "float32", (2, 12, 2, 24, 40), group=2, normalise=True, most_beta=2)
    inputs, _ = case.draw(DEVICE)
    state, outputs = inputs["initial_state"], []
    for kind, first, end in (("chunk", 0, 8), ("chunk", 8, 8), ("fused_recurrent", 8, 9), ("fused_recurrent", 9, 12)):
        tokens = {name: x[:, first:end] for name, x in inputs.items() if name != "initial_state"}
        out, state = getattr(gdn_ref, f"{kind}_{member}")(**tokens, initial_state=state, use_cache=True, **OPTIONS)
        outputs.append(out)
    assert_alike([torch.cat(outputs, 1), state], exactly(case, inputs))


def test_decoding_takes_packed_sequences_and_gives_gradients():
    case = Case("gated_delta_rule", "float32", (1, 5, 1, 16, 16), normalise=True, borders=(0, 1, 1, 5))
    (inputs, cotangents), borders = case.draw(DEVICE), torch.tensor(case.borders, device=DEVICE, dtype=torch.int32)

    def decode(given):
        return gdn_ref.fused_recurrent_gated_delta_rule(**given, cu_seqlens=borders, **OPTIONS)

    assert_alike(decode(inputs), exactly(case, inputs))
    assert_alike(
        results(decode, inputs, cotangents).values(), results(case.token_by_token, inputs, cotangents).values()
    )
    with pytest.raises(ValueError, match="does not support state_v_first"):
        decode(inputs | {"state_v_first": True})


@pytest.mark.parametrize("borders", [None, (0, 3, 10)])
def test_torch_compile_takes_it_whole(borders):
    case = Case("gated_delta_rule", "float32", (1, 10, 2, 16, 16), group=2, borders=borders, states=bool(borders))
    (inputs, cotangents), cu_seqlens = case.draw(DEVICE), borders and torch.tensor(borders, device=DEVICE)

    def both(given):
        options = {"cu_seqlens": cu_seqlens, "output_final_state": case.states}
        with torch.no_grad():
            decoded = gdn_ref.fused_recurrent_gated_delta_rule(**given, **options)[0]
        out, state = gdn_ref.chunk_gated_delta_rule(**given, **options)
        return out + decoded, state

    compiled = torch.compile(
        both, fullgraph=True, dynamic=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    assert_alike(results(compiled, inputs, cotangents).values(), results(both, inputs, cotangents).values())
    arguments = *map(inputs.get, ("q", "k", "v", "g", "beta", "w", "initial_state")), cu_seqlens, 0.5, True, True, False
    torch.library.opcheck(torch.ops.gdn_ref.forward, arguments, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.skipif(DEVICE == "cpu", reason="needs an NVIDIA GPU")
def test_a_cuda_graph_follows_other_borders():
    case, later = (Case("kda", "float32", (1, 200, 2, 32, 32), normalise=True, borders=(0, n, 200)) for n in (7, 128))
    (inputs, cotangents), borders = case.draw(DEVICE), torch.tensor(case.borders, device=DEVICE)

    def step():
        return results(lambda given: gdn_ref.chunk_kda(**given, cu_seqlens=borders, **OPTIONS), inputs, cotangents)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step()
    borders.copy_(torch.tensor(later.borders))
    graph.replay()
    assert_alike(found.values(), results(later.token_by_token, inputs, cotangents).values())


def test_qwen3_next_trains_and_generates(monkeypatch):
    qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "mlp_only_layers": [0, 1], "head_dim": 16}
    config = qwen.Qwen3NextConfig(
        num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], **heads, **sizes
    )
    tokens, calls = torch.randint(32, (1, 12), device=DEVICE), []

    def train_and_generate():
        torch.manual_seed(0)
        model = qwen.Qwen3NextForCausalLM(config).to(DEVICE)
        (loss := model(tokens, labels=tokens).loss).backward()
        made = model.generate(tokens, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
        return loss, model.model.layers[0].linear_attn.in_proj_qkvz.weight.grad, *made.logits

    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
        monkeypatch.setattr(qwen, name, inspect.unwrap(getattr(qwen, name)))  # It would call fla, if that is installed.
    wanted = train_and_generate()
    for theirs, ours in (("chunk", "chunk"), ("recurrent", "fused_recurrent")):
        function = getattr(gdn_ref, f"{ours}_gated_delta_rule")
        noting = lambda *args, function=function, **options: calls.append(function) or function(*args, **options)  # noqa: E731
        monkeypatch.setattr(qwen, f"torch_{theirs}_gated_delta_rule", noting)
    assert_alike(train_and_generate(), wanted)
    assert len(set(calls)) == 2
