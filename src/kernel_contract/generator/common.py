"""Steps that many families take. A tuple holds forms of one structure."""

from typing import Any

from kernel_contract.generator.step import Exact, Number, Step, Tensor, Weight

EPS = Number((1e-5, 1e-6))
LENGTHS = Exact("torch.randint(1, length + 1, (batch,))")

RELU = Step("apply ReLU", "F.relu({h})", makes="positive", pointless_on="positive")
GELU = (Step("apply GELU", "F.gelu({h})"), Step("apply the tanh GELU", 'F.gelu({h}, approximate="tanh")'))
SILU = (
    Step("apply SiLU", "F.silu({h})"),
    Step("apply SiLU", "F.silu({h})"),
    Step("apply the quick GELU", "{h} * torch.sigmoid(1.702 * {h})"),
)
SIGMOID = Step("take the sigmoid", "torch.sigmoid({h})", makes="positive bounded")
SOFTCAP = Step("cap it softly", "{cap} * torch.tanh({h} / {cap})", cap=Number((15.0, 30.0, 50.0)))
TANH = (Step("take tanh", "torch.tanh({h})", makes="bounded"), SOFTCAP)
RELU_SQUARED = Step("apply squared ReLU", "F.relu({h}).square()", makes="positive", pointless_on="positive")
LEAKY_RELU = Step(
    "apply leaky ReLU", "F.leaky_relu({h}, {slope})", slope=Number((0.01, 0.1, 0.2)), pointless_on="positive"
)
SOFTPLUS = Step("apply softplus", "F.softplus({h})", makes="positive")
HARDSWISH = Step("apply hard swish", "F.hardswish({h})")
MISH = Step("apply Mish", "F.mish({h})")
ELU = Step("apply ELU", "F.elu({h})", pointless_on="positive")
CLAMP = Step("clip it", "{h}.clamp(-{limit}, {limit})", limit=Number((1.0, 2.0, 3.0)), pointless_on="bounded")
ABS = Step("take magnitudes", "{h}.abs()", makes="positive")
SQUARE = Step("square it", "{h}.square()", makes="positive")
LOGARITHM = Step("compress it with a logarithm", "torch.log1p({h}.abs())")
USUAL_ACTIVATIONS = (RELU, GELU, SILU, RELU_SQUARED)
ACTIVATIONS = (*USUAL_ACTIVATIONS, SIGMOID, TANH, LEAKY_RELU, SOFTPLUS, HARDSWISH, MISH, ELU)

BIAS = Step("add a bias", "{h} + {bias}", bias=Weight())
RESIDUAL = Step("add the residual", "{h} + {residual}", residual=Tensor(), kept="stream")
ADDITIONS = (
    BIAS,
    RESIDUAL,
    RESIDUAL,
    Step("add a bias and the residual", "{h} + {bias} + {residual}", bias=Weight(), residual=Tensor(), kept="stream"),
    Step(
        "add a scaled residual",
        "{h} + {alpha} * {residual}",
        alpha=Number((0.5, 1.5, 2.0)),
        residual=Tensor(),
        kept="stream",
    ),
)
SCALES = (
    Step("scale each channel", "{h} * {scale}", scale=Weight()),
    Step("scale each token", "{h} * {token_scale}", token_scale=Tensor("{rows}, 1", "torch.rand({})")),
)
LAYER_SCALE = (
    Step(
        "scale it and add the residual", "{residual} + {gamma} * {h}", residual=Tensor(), gamma=Weight(), kept="stream"
    ),
    Step("scale and shift each channel", "{h} * {scale} + {bias}", scale=Weight(), bias=Weight()),
)
_KEEP, _RATE = Exact("torch.rand({all}) > 0.1"), Number((0.1,), (0, 0.9))
MASKS = (
    Step("apply a dropout mask", "torch.where({keep}, {h} / (1 - {rate}), 0)", keep=_KEEP, rate=_RATE),
    Step("zero the padding", "torch.where({real}[..., None], {h}, 0)", real=Exact("torch.rand({rows}) > 0.2")),
)
DROPOUT_RESIDUAL = Step(
    "apply dropout and add the residual",
    "{residual} + torch.where({keep}, {h} / (1 - {rate}), 0)",
    residual=Tensor(),
    keep=_KEEP,
    rate=_RATE,
    kept="stream",
)
SILU_GATE = Step("gate it with SiLU", "{h} * F.silu({gate})", gate=Tensor())
SIGMOID_GATE = Step("gate it with a sigmoid", "{h} * torch.sigmoid({gate})", gate=Tensor())
GELU_GATE = Step("gate it with GELU", '{h} * F.gelu({gate}, approximate="tanh")', gate=Tensor())
GATES = (SILU_GATE, SIGMOID_GATE, GELU_GATE)
HIGHWAY = Step(
    "mix it with the residual by a gate",
    "torch.lerp({residual}, {h}, torch.sigmoid({gate}))",
    residual=Tensor(),
    gate=Tensor(),
)

_RMS = "{h} * torch.rsqrt({h}.square().mean(-1, keepdim=True) + {eps})"
RMS_NORM = (
    Step("apply an RMS norm", _RMS + " * {weight}", eps=EPS, weight=Weight(), level=2),
    Step("apply an RMS norm", _RMS + " * {weight}", eps=EPS, weight=Weight(), level=2),
    Step("apply an RMS norm with a gain around 1", _RMS + " * (1 + {weight})", eps=EPS, weight=Weight(), level=2),
    Step("scale it to unit length", _RMS.replace("mean", "sum"), eps=EPS, level=2),
)
LAYER_NORM = (
    Step(
        "apply a layer norm",
        "F.layer_norm({h}, {h}.shape[-1:], {weight}, {bias}, {eps})",
        weight=Weight(),
        bias=Weight(),
        eps=EPS,
        level=2,
    ),
    Step("apply a layer norm with no gain", "F.layer_norm({h}, {h}.shape[-1:], eps={eps})", eps=EPS, level=2),
)
NORMS = (RMS_NORM, LAYER_NORM)
SOFTMAX = Step("take the softmax", "{h}.softmax(-1)", level=2)
LOG_SOFTMAX = Step("take the log-softmax", "{h}.log_softmax(-1)", level=2)


def linear(phrase: str, outputs: str, *, bias: bool, name: str = "projection") -> Step:
    weight = Weight(f"{outputs}, {{last}}", "torch.randn({}) / {last}**0.5", widened=False)
    operands: dict[str, Any] = {name: weight} | ({f"{name}_bias": Weight(outputs, widened=False)} if bias else {})
    code = f"F.linear({{h}}.to({{dtype}}), {', '.join(f'{{{each}}}' for each in operands)}).float()"
    return Step(phrase, code, gives=f"{{rows}}, {outputs}", level=3, makes="product", **operands)
