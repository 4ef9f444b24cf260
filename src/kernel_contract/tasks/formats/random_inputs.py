"""What a definition means by a random input. Its harness goes by the name, so that a variance is positive, say."""

import re

from kernel_contract.tasks.formats.definitions import Tensor

_NORMAL, _UNIFORM = "torch.randn({shape})", "torch.rand({shape}).abs()"  # Probes redraw it with either sign.
_FLOATS = {
    r".*norm\d*_weight": "torch.ones({shape})",
    r".*norm\d*_bias": "torch.zeros({shape})",
    r"causal": "torch.full({shape}, torch.finfo({dtype}).min, dtype={dtype}).triu(1)",
    r"binary": "torch.randint(2, {shape})",
    r"(rope_)?cos(_cached)?": f"{_NORMAL}.cos()",
    r"(rope_)?sin(_cached)?": f"{_NORMAL}.sin()",
    r"(.*_)?(r?std|var|variance)\d*": f"({_NORMAL}.abs() + 0.1)",
    r"A_cumsum": f"(-0.1 * {_UNIFORM}).cumsum(-1)",
    r"A_log": f"(-1 - 4 * {_UNIFORM})",
    r"A": f"(-0.001 - {_UNIFORM})",
    r"g": f"(-5 * {_UNIFORM})",
    r"(attn|attention|routing)_weights|softmax": f"{_NORMAL}.softmax(-1)",
    r"matrix": f"({_NORMAL} / ({{last}}) ** 0.5)",
}
_MASKS = re.compile("(x|text|aspect_ratio|drop|attention)_mask")
_MATRICES = re.compile(r"(weight|.*_(weights?|projs?|weight_matrix))\d*")


def _roles(name: str, tensor: Tensor) -> list[str]:
    """Its name, and what that and its description say that it is."""
    about, shape = (tensor.description or "").lower(), tensor.shape or []
    square = len(shape) > 1 and shape[-1] == shape[-2]
    two_valued = re.search(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked", about)
    roles = {
        "causal": square
        and (name in ("attention_mask", "causal_mask") or re.search("(?=.*causal).*attention mask", about)),
        "binary": _MASKS.fullmatch(name) or (name.endswith("_mask") and two_valued),
        "softmax": "softmax" in about and "output" in about,
        "matrix": len(shape) > 1 and _MATRICES.fullmatch(name),
    }
    return [role for role, found in roles.items() if found] + [name] * (name not in roles)


def draw(name: str, tensor: Tensor) -> str:
    """As Python."""
    sizes, dtype = tensor.shape or [], f"torch.{tensor.dtype}"
    shape = f"[{', '.join(sizes)}]"
    if tensor.dtype.startswith("float8"):
        return f"torch.randn({shape}).clamp(-2, 2).to({dtype})"
    if "float" not in tensor.dtype:
        bounds = {"bool": "2", "uint8": "256", "int8": "-128, 128"}.get(tensor.dtype, "-1024, 1024")
        return f"torch.randint({bounds}, {shape}, dtype={dtype})"
    roles = _roles(name, tensor)
    fitting = (text for pattern, text in _FLOATS.items() if any(re.fullmatch(pattern, role) for role in roles))
    text = next(fitting, "torch.randn({shape}, dtype={dtype})")
    text += "" if "{dtype}" in text else ".to({dtype})"
    return text.format(shape=shape, dtype=dtype, last=sizes and sizes[-1])
