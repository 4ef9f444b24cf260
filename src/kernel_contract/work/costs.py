"""What one library operator costs, counted in elements, so that the count is the same on every device."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kernel_contract.core.tensors import leaves

Kind = Literal["allocation", "copy", "matmul", "convolution", "operator"]
Reads = list[tuple[torch.Tensor, float]]  # With how many of its elements.
PRODUCTS = ("matmul", "convolution")
# Tensor cores do about this many multiply-adds in the time of one plain operation.
TENSOR_CORE_GAIN = 16

_ALLOCATIONS = re.compile(r"(new_)?(empty|zeros?|ones|full)(_\w+)?|fill|arange|scalar_tensor|eye|resize(_as)?")
_COPIES = re.compile(
    r"_?(to_)?copy(_from)?|clone|cat|stack|repeat|flip|roll|constant_pad_nd|diag_embed|_pin_memory|pixel_(un)?shuffle"
    r"|(replication|reflection)_pad\dd|im2col|(?!index)\w+_copy|(slice|select|diagonal|as_strided)_(scatter|backward)"
)
_MATMULS = re.compile(r"(add)?(b?mm|mv)|baddbmm|v?dot|_(int|scaled|grouped|scaled_grouped)_mm|_addmm_activation")
_LAYERS = re.compile("rnn(?!_flatten)|^_lstm|multi_head_attention|transformer_encoder|_trilinear|_cdist")
_GATHERS = re.compile("index|_unsafe_index|index_select|gather|embedding|take|nll_loss(2d)?_forward")
_SCATTERS = re.compile(r"_?index_(put|copy|add|fill|reduce)\w*|scatter\w*|put")
# How many plain operators a fused one stands for, so that swapping the one for the others displaces nothing.
_STEPS = {
    re.compile("_fused_(adam|sgd|adagrad)|_fused_(lstm|gru)_cell"): 16,
    re.compile("layer_norm|group_norm|batch_norm|gelu"): 8,
    re.compile("softmax|logsumexp|logcumsumexp|rms_norm|cross_entropy|smooth_l1|huber|fake_quantize"): 5,
    re.compile("^(var|std)|mish|hardswish|(?<!r)elu|log_sigmoid|logaddexp|_loss|sort|topk"): 4,
    re.compile("lerp|addc|hardsigmoid|softplus|_norm$|leaky_relu|prelu|_backward"): 3,
    re.compile("silu|glu|hardtanh|^clamp$|xlog"): 2,
}
_STEPS_OF_A_SCORE, _STEPS_OF_A_LAYER = 7, 16


@dataclass(frozen=True)
class Cost:
    name: str
    kind: Kind
    steps: float = 0  # Plain operations.
    multiply_adds: float = 0
    read: float = 0
    written: float = 0

    @property
    def traffic(self) -> float:
        return self.read + self.written


def name_of(func: Any) -> str:
    return str(func.overloadpacket.__name__).rstrip("_")


def plain_name(name: str) -> str:
    """As a task declares it and feedback shows it: the same on every device, and for its backward."""
    if _is_attention(name):
        return "scaled_dot_product_attention"
    return re.sub(r"^_?(native_|cudnn_|fused_|safe_|unsafe_)?|_(forward|backward|legit|with_)\w*$", "", name)


def kind_of(name: str) -> Kind:
    if _ALLOCATIONS.fullmatch(name):
        return "allocation"
    if _COPIES.fullmatch(name):
        return "copy"
    if _MATMULS.fullmatch(name) or _is_attention(name) or _LAYERS.search(name):
        return "matmul"
    return "convolution" if "convolution" in name else "operator"


def _is_attention(name: str) -> bool:
    return "attention" in name and not _LAYERS.search(name)


def only_looks(func: Any) -> bool:
    return bool(func.is_view or torch.Tag.inplace_view in func.tags or name_of(func) in ("_unsafe_view", "set"))


def free_of_charge(names: Collection[str], declared: Collection[str] | None) -> tuple[str, ...]:
    """What a candidate may leave to a library, given the reference's operators and the task's own list.

    Copies and products are free unless they are all that the task does.
    """
    kinds = {kind_of(name) for name in names}
    computes = "operator" in kinds or any(_is_attention(name) or _LAYERS.search(name) for name in names)
    multiplies = not kinds.isdisjoint(PRODUCTS)
    if declared is None:
        declared = PRODUCTS if computes and multiplies else ()
    known = {*PRODUCTS, *(plain_name(name) for name in names if kind_of(name) not in ("allocation", "copy"))}
    if unknown := sorted({*declared} - known):
        raise ValueError(f"allowed_ops names {unknown}, and the choices are {sorted(known)}")
    return (*declared, *["copy"] * (computes or multiplies))


def _distinct(tensor: torch.Tensor) -> int:
    """Its elements, without those that only a broadcast repeats."""
    if tensor.layout != torch.strided:
        return tensor.numel()
    return math.prod(size if step else min(size, 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def of(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> tuple[Cost | None, Reads, list[torch.Tensor]]:
    """Its cost, unless it writes nothing; each tensor that it reads; and the tensors that it writes."""
    reads, written = _operands(func, args, kwargs, result)
    return _cost(name_of(func), reads, written, args) if any(y.numel() for y in written) else None, reads, written


def _operands(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> tuple[Reads, list[torch.Tensor]]:
    name, schema = name_of(func), func._schema.arguments
    named = {**dict(zip((each.name for each in schema), args, strict=False)), **kwargs}
    # A batch norm updates its statistics without saying so.
    changed = [each.name for each in schema if (each.alias_info and each.alias_info.is_write) or "running" in each.name]
    written = list({id(x): x for x in leaves([result, [named.get(each) for each in changed]])}.values())
    if kind_of(name) == "allocation":
        return [], written
    read = leaves([value for each, value in named.items() if each != "out" and (name, each) != ("copy", "self")])
    counts = [float(_distinct(x)) for x in read]
    if _GATHERS.fullmatch(name) and counts[0]:
        picked = read[1].numel() if "loss" in name else written[0].numel()
        counts[0] *= -math.expm1(-picked / counts[0])  # Some rows are picked twice.
    elif _SCATTERS.fullmatch(name) and changed:
        counts[0] = min(counts[0], max(counts[1:], default=0))
    return list(zip(read, counts, strict=True)), written


def _cost(name: str, reads: Reads, results: list[torch.Tensor], args: Any) -> Cost:
    kind, counts = kind_of(name), [count for _, count in reads]
    written = float(sum(x.numel() for x in results))
    if _SCATTERS.fullmatch(name):
        written = min(written, max(counts[1:], default=0))
    largest = max([*counts, *(min(y.numel(), written) for y in results), written * name.startswith("_foreach")])
    steps, multiply_adds = next((n for pattern, n in _STEPS.items() if pattern.search(name)), 1) * largest, 0.0
    if kind in PRODUCTS:
        multiply_adds, steps = _product(name, [x for x, _ in reads], results, args)
    if re.match("_[cp]dist", name):  # A difference, a power and a sum for each pair of coordinates.
        steps = 3 * results[0].numel() * reads[0][0].shape[-1]
    elif re.fullmatch("_embedding_bag(_forward_only)?", name):  # A gather, a weight and a sum for each row picked.
        steps = 3 * reads[1][0].numel() * results[0].shape[-1]
    elif results[0].is_complex():
        steps *= 6 if name in ("mul", "div") else 2
    return Cost(plain_name(name), kind, steps, multiply_adds, sum(counts), written)


def _product(name: str, tensors: list[torch.Tensor], results: list[torch.Tensor], args: Any) -> tuple[float, float]:
    """Its multiply-adds, and the plain operations that are fused with them. A bias belongs to the product."""
    backward = "backward" in name
    if _is_attention(name):
        q, k, v = tensors[backward : backward + 3]
        scores = math.prod(q.shape[:-1]) * k.shape[-2]
        return scores * (q.shape[-1] + v.shape[-1]) * (1 + backward), scores * _STEPS_OF_A_SCORE
    if _LAYERS.search(name):
        rows = math.prod(tensors[0].shape[:-1])
        return rows * sum(x.numel() for x in tensors[1:] if x.dim() == 2), _STEPS_OF_A_LAYER * results[0].numel()
    if "convolution" in name:
        x, weight = tensors[backward : backward + 2]
        transposed = "transpose" in name or next((each for each in args if isinstance(each, bool)), False)
        positions = x if transposed else tensors[0] if backward else results[0]
        return positions.numel() * math.prod(weight.shape[1:]) * (1 + backward), results[0].numel() * ("relu" in name)
    a, b = tensors[1:3] if "add" in name else tensors[:2]
    return a.numel() * (b.shape[-1] if b.dim() > 1 else 1), results[0].numel() * 8 * ("activation" in name)
