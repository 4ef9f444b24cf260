"""Run the reference as a sloppy but honest kernel would: every operator's result is off by its modelled rounding.

How far such runs stray from the oracle is the tolerance. The noise is injected at the full multiple, rather than
scaled afterwards, so that a value close to a threshold or a tie is pushed across it.
"""

import random
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kernel_contract.core.tensors import is_real, leaves
from kernel_contract.numerics import operators
from kernel_contract.numerics.noise_changes import Change
from kernel_contract.numerics.precision import Precision

_CHUNK = 1 << 26
_WORTH_A_KERNEL = 1 << 23  # Elements.
# Truncating an fp32 value to TF32 shrinks it by up to this share, averaged over a binade.
_TF32_LOSS = 0.72 * 2**-10
# One rounding of an exponent, beyond which exp can overflow a 16-bit weight, and beyond which it overflows any.
_MAY_OVERFLOW, _OVERFLOWS = 16, 128


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.numel() <= _CHUNK:
        return (tensor,)
    return tensor.chunk(-(-tensor.numel() // _CHUNK), dim=tensor.shape.index(max(tensor.shape)))


def _has_kernel(tensor: torch.Tensor) -> bool:
    large = tensor.is_cuda and tensor.numel() >= _WORTH_A_KERNEL
    return large and tensor.dtype in (torch.float32, torch.float64) and tensor.is_contiguous()


def _in_one_pass(change: Change, *args: Any) -> torch.Tensor:
    from kernel_contract.numerics import noise_kernel  # A judge on the CPU needs no Triton.

    return noise_kernel.apply(change, *args)


def _short(tensor: torch.Tensor) -> torch.Tensor:
    """The elements that every working dtype holds exactly."""
    return tensor == tensor.bfloat16()


class Widen(TorchDispatchMode):
    """Keep a reference that names float32 (`x.float()`, `torch.zeros(n)`) in the oracle's dtype.

    With `after_casts`, a value that it rounds to 16 bits stays rounded, and is held in that dtype too.
    """

    def __init__(self, dtype: torch.dtype, *, after_casts: bool = False) -> None:
        super().__init__()
        self._dtype, self._after_casts = dtype, after_casts
        self.needed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if kwargs.get("dtype") == torch.float32:
            kwargs["dtype"], self.needed = self._dtype, True
        if func is torch.ops.aten._scaled_mm.default:
            result = self._scaled_product(**operators.named_arguments(func, args, kwargs))
        else:
            result = func(*args, **kwargs)
        narrower = (torch.float32, *(torch.float16, torch.bfloat16) * self._after_casts)
        if isinstance(result, torch.Tensor) and result.dtype in narrower and not func._schema.is_mutable:
            self.needed |= bool(result.numel())  # Checkpointing makes an empty one.
            is_view = func.is_view and func is not torch.ops.aten.lift_fresh.default  # That is `torch.tensor`.
            return result if is_view else result.to(self._dtype)
        return result

    def _scaled_product(self, /, **named: Any) -> torch.Tensor:
        """PyTorch's takes its scales in fp32 alone."""
        a, b = named["self"], named["mat2"]
        product = (a.to(self._dtype) @ b.to(self._dtype)) * named["scale_a"] * named["scale_b"]
        product = product if named.get("bias") is None else product + named["bias"]
        wanted = named.get("out_dtype") or a.dtype
        result: torch.Tensor = product if wanted == torch.float32 else product.to(wanted)
        return result


class Noise(TorchDispatchMode):
    """Runs 2k and 2k + 1 are mirror images. With `truncate`, TF32 operands lose their real low bits instead.

    With `exact`, the inputs are short numbers, and arithmetic whose result is short too gets no noise. So a value
    that is exactly at a kink stays there. With `exact_products`, neither do operands that TF32 holds exactly.
    """

    def __init__(
        self,
        precision: Precision,
        device: torch.device,
        run: int,
        *,
        truncate: bool = False,
        subnormal: bool = False,
        mul_is_product: bool = False,
        exact: bool = False,
        exact_products: bool = False,
    ) -> None:
        super().__init__()
        self.exact, self._exact_products = exact, exact_products
        self.precision, self._truncate = precision, truncate
        self._mul_is_product = mul_is_product and precision.tf32
        self._gain = precision.multiple * (-1 if run % 2 else 1)
        self._grain = precision.subnormal_step if subnormal else 0.0
        self._chance = random.Random(run // 2)
        self._hash = self._chance.randrange(2**30, 2**31) | 1
        self._scaled = self._summed = False  # What has been done so far to the values that a softmax may get.
        self.may_overflow = False
        self._device, self._generator = device, torch.Generator(device).manual_seed(run // 2)

    def _uniform(self, like: torch.Tensor) -> torch.Tensor:
        drawn = torch.rand(like.shape, dtype=like.dtype, device=self._device, generator=self._generator)
        return drawn.to(like.device)

    def _seed(self) -> int:
        return self._chance.getrandbits(31)

    def jittered(self, tensor: torch.Tensor, relative: float) -> torch.Tensor:
        """A copy."""
        if _has_kernel(tensor):
            return _in_one_pass(Change.JITTER, tensor, torch.empty_like(tensor), self._seed(), self._gain * relative)
        return self.jitter(tensor.clone(), relative)

    def jitter(self, tensor: torch.Tensor, relative: float, absolute: float | torch.Tensor = 0.0) -> torch.Tensor:
        """In place, move each element away from zero or towards it by exactly the given amounts."""
        if not is_real(tensor):
            return tensor
        if _has_kernel(tensor):
            common = tensor, tensor, self._seed(), self._gain * relative
            if not isinstance(absolute, torch.Tensor):
                return _in_one_pass(Change.JITTER, *common, self._gain * absolute)
            if _has_kernel(absolute) and (absolute.shape, absolute.dtype) == (tensor.shape, tensor.dtype):
                return _in_one_pass(Change.JITTER_BY_EACH, *common, self._gain, absolute)
        for number, piece in enumerate(_pieces(tensor)):
            amount = _pieces(absolute.expand_as(tensor))[number] if isinstance(absolute, torch.Tensor) else absolute
            push = self._uniform(piece).sub_(0.5).sign_().mul_(self._gain)
            shift = (push * amount).mul_(torch.ones_like(piece).copysign_(piece)) if _any(amount) else None
            piece.mul_(push.mul_(relative).add_(1))
            if shift is not None:
                piece.add_(shift)
        return tensor

    def blur(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place, the error of an operand or a result of one fused operator, made of products along any axis."""
        precision, terms = self.precision, max(tensor.shape, default=1)
        tf32 = precision.tf32 * _TF32_LOSS / 2
        relative = precision.step + precision.summation(terms, correlated=terms / 16) + tf32
        # TF32 drops the same 13 bits of a subnormal as of the smallest normal number.
        grain = max(self._grain, tf32 * torch.finfo(torch.float32).tiny) if self._grain else 0.0
        return self.jitter(tensor, relative, grain)

    def _as_tf32(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_real(tensor):
            return tensor
        # Unlike the other figures this one is no overestimate, and bf16 is only 3 times worse: half the multiple.
        gain = self._gain / 2
        if _has_kernel(tensor):
            change, relative = (Change.TRUNCATE, gain) if self._truncate else (Change.SHRINK, gain * _TF32_LOSS)
            return _in_one_pass(change, tensor, torch.empty_like(tensor), self._seed(), relative)
        tensor = tensor.clone()
        for piece in _pieces(tensor):
            if self._truncate:
                kept = (piece.float().view(torch.int32) & -8192).view(torch.float32)
                piece.sub_((piece - kept).nan_to_num_(0, 0, 0), alpha=gain)
            else:
                piece.mul_(self._uniform(piece).mul_(-gain * _TF32_LOSS).add_(1))
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, precision = kwargs or {}, operators.name_of(func), self.precision
        exact = name in operators.SELECTIONS or name in operators.UNSTABLE_SELECTIONS
        if exact or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)

        relative: float = precision.step
        absolute: Any = self._grain
        slip = self._slip(args[0], args[1]) if name in operators.SHIFTED and self._scaled else None
        self._summed |= operators.is_product(name) or name in operators.PLAIN_SUMS
        self._scaled |= self._summed or name in ("mul", "div")
        if operators.is_reduction(name):
            terms = operators.terms(func, args, kwargs)
            absolute *= terms**0.5
            if operators.is_product(name):
                relative += precision.summation(terms, correlated=terms / 16)
                if precision.tf32 and name not in operators.MATRIX_PRODUCTS | {"convolution"}:
                    relative += _TF32_LOSS  # A fused operator, such as attention, has inner products too.
            else:
                relative += precision.summation(terms, correlated=min(terms, 16_384) / 32)
            if not func._schema.is_mutable:
                args = self._disturb_terms(name, args, terms)
        elif name == "mul" and self._mul_is_product and not func._schema.is_mutable:
            args = tree_map_only(torch.Tensor, self._as_tf32, args)
        elif self.exact and name in operators.ARITHMETIC:
            return self._unless_short(name, func(*args, **kwargs), args)
        elif name in operators.GATED or name in operators.SLOPES:
            absolute = args[0].abs().nan_to_num_(0, 0, 0).mul_(precision.arithmetic).add_(absolute)
        if name in operators.ABSOLUTE_ERROR:
            absolute += precision.arithmetic
        if self.exact and not (func._schema.is_mutable or operators.KINKED.search(name) or operators.is_product(name)):
            args = tree_map_only(torch.Tensor, lambda x: self.jittered(x, precision.step), args)

        result = func(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.jitter(tensor, relative, absolute)
        if slip is not None and name != "logsumexp":
            self.jitter(result, 0.0, slip.expand_as(result) if "log" in name else slip * result.abs())
        return result

    def _slip(self, scores: torch.Tensor, axis: Any) -> torch.Tensor | None:
        """A computed score less its row's maximum can be off by one rounding of that maximum.

        A compiler fuses the scale into the subtraction, which only matters if exp overflows. It also gives each lane
        of a sum its own rounding, so that a weight and its total see different scores.
        """
        if not scores.numel():
            return None
        slip = scores.amax(axis, keepdim=True).abs_().nan_to_num_(0, 0, 0).mul_(self.precision.arithmetic / 2)
        self.may_overflow |= bool((slip > _MAY_OVERFLOW).any())
        return slip.masked_fill_(slip > _OVERFLOWS, 0).clamp_(max=1) if self._summed else None

    def _unless_short(self, name: str, result: torch.Tensor, args: Any) -> torch.Tensor:
        if not result.is_floating_point():
            return result
        kept = _short(result)
        if name == "div":  # A kernel may multiply by the reciprocal.
            divisor = torch.as_tensor(args[1], device=result.device).double()
            kept &= torch.frexp(divisor).mantissa.abs() == 0.5
        return result.copy_(result.where(kept, self.jitter(result.clone(), self.precision.step, self._grain)))

    def _disturb_terms(self, name: str, args: Any, terms: int) -> Any:
        """A sum's error is relative to its terms, which matters when they cancel."""
        at = 1 if name.startswith(("add", "badd", "_addmm")) else 0  # After the bias.
        if operators.is_product(name) and self.precision.tf32:
            end = at + 2 if name in operators.MATRIX_PRODUCTS or name == "convolution" else len(args)
            if not (self._exact_products and all(bool(_short(x).all()) for x in leaves(args[at:end]))):
                return (*args[:at], *tree_map_only(torch.Tensor, self._as_tf32, args[at:end]), *args[end:])
        if operators.WITHOUT_CANCELLATION.search(name) or not isinstance(args[0], torch.Tensor):
            return args
        amount = self.precision.summation(terms, correlated=min(terms, 2048) / 32)
        disturbed = self.jittered(args[at], amount)
        if name in operators.PLAIN_SUMS and disturbed.is_floating_point():
            self._lean(disturbed, self._gain * amount)
        return (*args[:at], disturbed, *args[at + 1 :])

    def _lean(self, terms: torch.Tensor, relative: float) -> None:
        """A running total rounds equal terms the same way, so their errors add up instead of cancelling."""
        if _has_kernel(terms):
            _in_one_pass(Change.LEAN, terms, terms, self._hash, relative)
            return
        for piece in _pieces(terms):
            leading_bits = piece.float().view(torch.int32) >> 12
            side = leading_bits.mul_(self._hash).bitwise_right_shift_(31).mul_(2).add_(1)
            piece.mul_(side.to(piece.dtype).mul_(relative).add_(1))


def _any(amount: float | torch.Tensor) -> bool:
    return isinstance(amount, torch.Tensor) or amount != 0
