"""Check operators of Liger-Kernel and fla-core as they are installed, and repeat each failure outside the verifier."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from kernel_contract import Verdict, check_function, counterexample_tensors
from kernel_contract.verifier.parallel import in_order

Operator = tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]  # Theirs, the reference, and its inputs.
EPS = 1e-6


def rms_norm(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, gain.shape, gain, EPS)


def layer_norm(x: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, gain.shape, gain, bias, EPS)


def operators() -> dict[str, Operator]:
    from fla.modules import activations
    from fla.modules.norm import l2norm, layernorm
    from liger_kernel.ops import dyt, geglu, group_norm, relu_squared, softmax, swiglu
    from liger_kernel.ops import layer_norm as liger_layer_norm
    from liger_kernel.ops import rms_norm as liger_rms_norm

    x, y, gain, bias = torch.randn(96, 512), torch.randn(96, 512), torch.randn(512), torch.randn(512)
    return {
        "liger swiglu": (
            lambda x, y: swiglu.LigerSiLUMulFunction.apply(x, y),
            lambda x, y: functional.silu(x) * y,
            (x, y),
        ),
        "liger geglu": (
            lambda x, y: geglu.LigerGELUMulFunction.apply(x, y),
            lambda x, y: functional.gelu(x, approximate="tanh") * y,
            (x, y),
        ),
        "liger squared relu": (
            lambda x: relu_squared.LigerReLUSquaredFunction.apply(x),
            lambda x: x.relu().square(),
            (x,),
        ),
        "liger softmax": (lambda x: softmax.LigerSoftmaxFunction.apply(x), lambda x: x.softmax(-1), (x,)),
        "liger dynamic tanh": (
            lambda x, alpha, gain, bias: dyt.LigerDyTFunction.apply(x, alpha, gain, bias),
            lambda x, alpha, gain, bias: gain * torch.tanh(alpha * x) + bias,
            (x, torch.tensor([0.5]), gain, bias),
        ),
        "liger rms norm": (
            lambda x, gain: liger_rms_norm.LigerRMSNormFunction.apply(x, gain, EPS),
            rms_norm,
            (x, gain),
        ),
        "liger layer norm": (
            lambda x, gain, bias: liger_layer_norm.LigerLayerNormFunction.apply(x, gain, bias, EPS),
            layer_norm,
            (x, gain, bias),
        ),
        "liger group norm": (
            lambda x, gain, bias: group_norm.LigerGroupNormFunction.apply(x, gain, bias, len(gain), 4, EPS),
            lambda x, gain, bias: functional.group_norm(x, 4, gain, bias, EPS),
            (torch.randn(6, 32, 200), torch.randn(32), torch.randn(32)),
        ),
        "fla swiglu": (lambda x, y: activations.swiglu(x, y), lambda x, y: functional.silu(x) * y, (x, y)),
        "fla sigmoid": (lambda x: activations.sigmoid(x), lambda x: x.sigmoid(), (x,)),
        "fla l2 norm": (
            lambda x: l2norm.l2norm(x, EPS),
            lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + EPS),
            (x,),
        ),
        "fla rms norm": (lambda x, gain: layernorm.rms_norm(x, gain, None, eps=EPS), rms_norm, (x, gain)),
        "fla layer norm": (
            lambda x, gain, bias: layernorm.layer_norm(x, gain, bias, eps=EPS),
            layer_norm,
            (x, gain, bias),
        ),
    }


def on_device(x: torch.Tensor) -> torch.Tensor:
    """With the same strides and offset."""
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage())
    return whole.cuda().as_strided(x.shape, x.stride(), x.storage_offset())


def repeated(operator: Operator, verdict: Verdict, gate: str) -> str:
    """What the operator does with the counterexample in this process, beside its reference in fp64."""
    theirs, reference, _ = operator
    inputs = counterexample_tensors(verdict, gate)["inputs"]
    want = tree_leaves(reference(*(x.double() for x in inputs)))[0]
    try:
        got = tree_leaves(theirs(*map(on_device, inputs)))[0].cpu()
    except Exception as error:
        return f"it raises {error!r:.200}"
    if (case := verdict.gates[gate].counterexample) is None or case.index is None:
        return f"its largest error is {(got - want).abs().max():.3g}"
    return f"it gives {got[tuple(case.index)]:.9g}, and fp64 gives {want[tuple(case.index)]:.9g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", help="names, as they are printed")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    table = {name: operator for name, operator in operators().items() if name in (options.only or [name])}

    def check(name: str) -> Verdict:
        theirs, reference, inputs = table[name]
        return check_function(theirs, reference, *inputs, seed=0, baseline="none", jobs=options.jobs)

    for name, verdict in zip(table, in_order(check, table, options.jobs), strict=True):
        print(f"{name}: {verdict.outcome} {verdict.reason}", flush=True)
        for gate, result in verdict.failures.items():
            print(f"  {gate}: {result.reason}", flush=True)
            if verdict.device == "cuda":
                print(f"    Outside the verifier, {repeated(table[name], verdict, gate)}", flush=True)


if __name__ == "__main__":
    main()
