"""Convolutions, with the norms, activations and pooling around them."""

from kernel_contract.generator import common
from kernel_contract.generator.draft import Draft
from kernel_contract.generator.real_models import STAGES
from kernel_contract.generator.step import Step, Tensor, Weight

_PER_CHANNEL = Weight("{channels}")
_GROUP_NORM = Step(
    "apply a group norm",
    "F.group_norm({h}, 8, {weight}, {bias}, {eps})",
    weight=_PER_CHANNEL,
    bias=_PER_CHANNEL,
    eps=common.EPS,
)
_FROZEN_NORM = Step(
    "apply a batch norm with fixed statistics",
    "F.batch_norm({h}, {mean}, {variance}, {weight}, {bias})",
    mean=Tensor("{channels}"),
    variance=Tensor("{channels}", "torch.rand({}) + 0.5", (0, None)),
    weight=_PER_CHANNEL,
    bias=_PER_CHANNEL,
    makes="product",
)
_CHANNEL_NORM = Step(
    "normalise each pixel over its channels",
    "pixels = {h}.movedim(1, -1)",
    "F.layer_norm(pixels, pixels.shape[-1:], {weight}, {bias}, {eps}).movedim(-1, 1)",
    weight=_PER_CHANNEL,
    bias=_PER_CHANNEL,
    eps=common.EPS,
)
_FILM = Step(
    "modulate each image's channels",
    "{h} * (1 + {scale}[..., None, None]) + {shift}[..., None, None]",
    scale=Tensor("batch, {channels}"),
    shift=Tensor("batch, {channels}"),
    makes="product",
)
_EXCITED = Step(
    "weight its channels by a gate",
    "{h} * torch.sigmoid({attention})[..., None, None]",
    attention=Tensor("batch, {channels}"),
)
_UPSAMPLED = Step(
    "double the resolution",
    "F.interpolate({h}, scale_factor=2.0)",
    gives="batch, {channels}, 2 * height, 2 * width",
)
_POOLS = (
    Step("take the largest of each 2x2 patch", "F.max_pool2d({h}, 2, ceil_mode=True)"),
    Step("average each 2x2 patch", "F.avg_pool2d({h}, 2, ceil_mode=True)"),
    Step("average over each image", "{h}.mean((2, 3))", pointless_on="product"),
    Step("keep each channel's largest value", "{h}.amax((2, 3))"),
)


def _convolution(phrase: str, taps: int, *, depthwise: bool = False, transposed: bool = False) -> Step:
    sizes = "channels, 1" if depthwise else "channels, filters" if transposed else "filters, channels"
    fan_in = str(taps) if depthwise else "channels**0.5" if taps == 1 else f"({taps} * channels**0.5)"
    options = f", padding={taps // 2}" * (taps > 1) + ", groups=len({kernel})" * depthwise
    return Step(
        phrase,
        f"F.conv{'_transpose' * transposed}2d({{h}}.to({{dtype}}), {{kernel}}, {{kernel_bias}}{options}).float()",
        kernel=Weight(f"{sizes}, {taps}, {taps}", f"torch.randn({{}}) / {fan_in}", widened=False),
        kernel_bias=Weight("channels" if depthwise else "filters", widened=False),
        level=3,
        makes="product",
    )


def compose(d: Draft) -> None:
    stage, depthwise = d.chance.of(STAGES), d.chance.below(0.3)
    d.parts.origin, d.parts.backward, d.words["channels"] = stage.name, False, "channels"
    d.size(batch=d.count_for(2 * stage.channels * stage.side**2), channels=stage.channels, filters=stage.channels)
    d.size(height=stage.side, width=stage.side)
    d.start("x", Tensor("batch, channels, height, width"))
    before = d.pick((), (common.RELU,), (common.SILU[0],), (_GROUP_NORM, common.SILU[0]), (_FROZEN_NORM, common.RELU))
    for step in before:
        d.take(step)
    if upsampled := d.pick(False, True) if not before else False:
        d.take(_UPSAMPLED)
    taps = d.chance.of((3, 5, 7) if depthwise else (1, 3, 3))
    transposed = not depthwise and taps > 1 and d.chance.below(0.15)
    kind = f"{'depthwise ' * depthwise}{'transposed ' * transposed}{taps}x{taps}"
    step = _convolution(f"apply a {kind} convolution", taps, depthwise=depthwise, transposed=transposed)
    channels = d.words["channels"] = "channels" if depthwise else "filters"
    step.gives = f"batch, {channels}, {'2 * ' * upsampled}height, {'2 * ' * upsampled}width"
    d.take(step)
    norm = d.pick(None, _GROUP_NORM, _FROZEN_NORM, _CHANNEL_NORM, _FILM)
    d.then(norm)
    grouped = ["channels"] * (_GROUP_NORM in before) + [channels] * (norm is _GROUP_NORM)
    d.parts.terms |= {"multiple_of": dict.fromkeys(grouped, 8)} if grouped else {}
    d.then(None, common.RELU, common.GELU, common.SILU, common.LEAKY_RELU, common.HARDSWISH, common.MISH, common.ELU)
    d.then(None, common.RESIDUAL, _EXCITED, *_POOLS)
    d.multiplies("convolution", left_to_a_library=0.3 if depthwise else 0.8)
    d.finish()
