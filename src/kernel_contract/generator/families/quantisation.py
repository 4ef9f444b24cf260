"""Quantisation at the end of a fused row, and dequantisation at its start."""

from typing import Any

from kernel_contract.generator import common
from kernel_contract.generator.draft import Draft
from kernel_contract.generator.step import Exact, Size, Step, Tensor, Weight

_CODES = ".round().nan_to_num(0)"


def _quantiser(phrase: str, *code: str, level: int = 2, **operands: Any) -> Step:
    return Step(f"quantise {phrase}", *code, level=level, smooth=False, **operands)


_QUANTISERS: tuple[tuple[Step, list[str]], ...] = (  # With the other values that each returns.
    (
        _quantiser(
            "each row to int8",
            "step = {h}.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127",
            f"({{h}} / step){_CODES}.to(torch.int8)",
        ),
        ["step"],
    ),
    (
        _quantiser(
            "each row to uint8 between its ends",
            "low, high = {h}.amin(-1, keepdim=True), {h}.amax(-1, keepdim=True)",
            "step = (high - low).clamp(min=1e-8) / 255",
            f"(({{h}} - low) / step){_CODES}.clamp(0, 255).to(torch.uint8)",
        ),
        ["step", "low"],
    ),
    (
        _quantiser(
            "to int8 with a fixed step for each channel",
            f"({{h}} / {{steps}}){_CODES}.clamp(-128, 127).to(torch.int8)",
            steps=Tensor("{last}", "0.02 + torch.rand({}) / 16", (0.01, 1)),
            level=1,
        ),
        [],
    ),
    (
        _quantiser(
            "each row to three levels",
            "step = {h}.abs().mean(-1, keepdim=True).clamp(min=1e-5)",
            f"({{h}} / step){_CODES}.clamp(-1, 1).to(torch.int8)",
        ),
        ["step"],
    ),
)
_INT8 = Exact("torch.randint(-128, 128, ({rows}, hidden), dtype=torch.int8)")


def _decoder(phrase: str, *code: str, level: int = 1, **operands: Any) -> Step:
    return Step(phrase, *code, level=level, gives="{rows}, hidden", smooth=False, **operands)


_DECODERS = (
    _decoder("dequantise int8 codes", "{codes}.float() * {h}", codes=_INT8),
    _decoder(
        "dequantise int8 codes with zero points",
        "({codes}.float() - {zeros}) * {h}",
        codes=_INT8,
        zeros=Exact("torch.randint(-16, 16, ({rows}, 1), dtype=torch.int8)"),
    ),
    _decoder(
        "dequantise an int32 product",
        "{codes}.float() * {h} * {column_scales}",
        codes=Exact("torch.randint(-4096, 4096, ({rows}, hidden), dtype=torch.int32)"),
        column_scales=Tensor("hidden", "torch.rand({}) / 16"),
    ),
    _decoder(
        "decode scaled 4-bit codes by a codebook",
        "{codebook}[{codes}.long()] * {h}",
        codebook=Weight("levels", "64 * torch.randn({})"),
        levels=Size((16,)),
        codes=Exact("torch.randint(levels, ({rows}, hidden), dtype=torch.uint8)"),
    ),
)


def compose(d: Draft) -> None:
    sizes = d.rows("hidden", d.model.hidden)
    if d.pick(True, False):
        d.start("x", Tensor(sizes))
        d.then(None, common.ADDITIONS, common.LAYER_SCALE, common.DROPOUT_RESIDUAL)
        d.then(None, *common.NORMS)
        d.then(None, *common.USUAL_ACTIVATIONS, common.SILU_GATE, common.GELU_GATE, common.CLAMP)
        step, more = d.pick(*_QUANTISERS)
        d.name = "codes"
        d.take(step)
        d.finish(*more, cast=False)
    else:
        d.start("scales", Tensor(sizes.replace("hidden", "1"), "torch.rand({}) / 32"))
        d.then(*_DECODERS)
        d.then(None, common.ADDITIONS, common.LAYER_SCALE)
        d.then(None, *common.NORMS)
        d.then(None, *common.USUAL_ACTIVATIONS, common.SILU_GATE, common.SOFTMAX)
        d.parts.terms |= {"fixed": ["levels"]} if "levels" in d.parts.sizes else {}
        d.finish()
