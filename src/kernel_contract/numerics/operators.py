"""What kind of rounding each ATen operator does."""

import math
import re
from typing import Any

import torch

# They copy, compare, select or round to an integer: no honest kernel's result can differ.
SELECTIONS = frozenset(
    """_to_copy _unsafe_view abs amax amin aminmax argmax argmin cat clamp clamp_max clamp_min clone constant_pad_nd
    copy embedding empty empty_like empty_strided eq fill flip full full_like gather ge gt hardtanh index index_select
    le lift_fresh lt masked_fill max max_pool2d_with_indices max_pool3d_with_indices maximum min minimum ne neg
    new_empty new_full new_ones new_zeros ones ones_like relu repeat roll scalar_tensor scatter stack tril triu where
    zero zeros zeros_like arange round floor ceil trunc sign sgn nan_to_num threshold threshold_backward
    hardtanh_backward frexp""".split()  # noqa: SIM905
)
# These also select, but which of two equal values they take is not defined.
UNSTABLE_SELECTIONS = frozenset({"sort", "topk", "median", "kthvalue", "mode"})
# Exact whenever their result is short enough, in any kernel. So is a division by a power of two.
ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div"})
# They round, but they choose their branch by comparing an operand, which needs no rounding.
KINKED = re.compile("leaky_relu|prelu|elu_backward|hard|shrink|l1_loss|huber|remainder|fmod|frac|floor_divide")
ACTIVATIONS = frozenset(
    "gelu silu mish tanh sigmoid relu leaky_relu elu softplus hardswish hardsigmoid hardtanh erf".split()  # noqa: SIM905
)
ALONG_AN_AXIS = re.compile("^(a|arg|cum|amin)?(max|min)$|max_pool|sort|topk")
ABSORBS_MINUS_INFINITY = re.compile("softmax$|sumexp|^(a|arg|cum)?max$|max_pool|sort|topk")
SHIFTED = frozenset({"_softmax", "_safe_softmax", "_log_softmax", "logsumexp"})  # By the maximum, before exp.
PLAIN_SUMS = frozenset({"sum", "mean", "cumsum"})
MATRIX_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot"})
# Honest forms of these subtract from or add to 1, as in 2 sigmoid(2x) - 1, so their error is absolute near zero.
ABSOLUTE_ERROR = frozenset(
    """tanh sigmoid elu celu expm1 log log2 log10 log1p softplus log_sigmoid_forward logsumexp _log_softmax erf erfc
    sin cos sinh asinh atanh""".split()  # noqa: SIM905
)
# x times one of the above.
GATED = frozenset({"gelu", "silu", "mish"})
# A gradient times a slope that is computed in the same way.
SLOPES = frozenset(f"{name}_backward" for name in GATED | {"tanh", "sigmoid", "elu", "softplus", "log_sigmoid"})

_OTHER_PRODUCTS = re.compile("convolution|attention|rnn|lstm|_transformer_enc|_trilinear|_cdist|_addmm_act|_scaled_mm")
_REDUCTIONS = re.compile("sum|mean|var|std|norm(?!al)|prod|softmax|loss|entropy|avg_pool|trace|_add$|_reduce|_bag")
# Their terms cannot cancel, so the error is relative to the result.
WITHOUT_CANCELLATION = re.compile("softmax$|sumexp|prod")


def name_of(func: Any) -> str:
    return str(func.overloadpacket.__name__).rstrip("_")


def is_product(name: str) -> bool:
    return name in MATRIX_PRODUCTS or bool(_OTHER_PRODUCTS.search(name))


def is_reduction(name: str) -> bool:
    return is_product(name) or bool(_REDUCTIONS.search(name))


def named_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)), **kwargs}


def has_open_ties(func: Any, kwargs: dict[str, Any]) -> bool:
    return name_of(func) in UNSTABLE_SELECTIONS and len(func._schema.returns) == 2 and not kwargs.get("stable")


def terms(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """How many values a reduction adds into one result. Errs on the high side."""
    name = name_of(func)
    named = named_arguments(func, args, kwargs)
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if not tensors or not tensors[0].numel():
        return 1
    x, size = tensors[0], tensors[0].numel()
    if name in MATRIX_PRODUCTS:
        return int(tensors[-2].shape[-1])
    if "convolution" in name and "backward" not in name:
        return int(tensors[1].numel() // tensors[1].shape[1 if named.get("transposed") else 0])
    if is_product(name):
        return max(x.shape)
    if "normalized_shape" in named:
        count = math.prod(named["normalized_shape"])
    elif "group" in named:
        count = size // (x.shape[0] * named["group"])
    elif "batch_norm" in name:
        count = size // x.shape[1]
    elif "kernel_size" in named:
        count = max(named["kernel_size"]) ** (x.dim() - 2)
    elif "output_size" in named:
        count = math.prod(x.shape[-len(named["output_size"]) :]) // math.prod(named["output_size"])
    elif named.get("dim") not in (None, []) and x.dim():
        dims = [named["dim"]] if isinstance(named["dim"], int) else named["dim"]
        count = math.prod(x.shape[dim] for dim in dims)
    else:
        count = size
    # A norm's backward also sums over the other axes, for its weight.
    return max(count, size // max(count, 1) if "norm_backward" in name else 1)
