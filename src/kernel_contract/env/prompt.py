"""The built-in prompt: the task, and all that a candidate is held to."""

from kernel_contract.core.brief import Brief
from kernel_contract.tasks.declared import without_split

_LAYOUTS = {
    "transposed": "transposed",
    "channels_last": "transposed",
    "sliced": "sliced",
    "padded": "padded",
    "offset": "unaligned",
}
_ALL_TIMED = " It is timed at the `shapes` of its `contract` too, and each counts alike."
_DEFAULT = """Make this PyTorch model faster with GPU kernels of your own, written in {language}.

```python
{source}
```

{answer}

{own_work}

Inputs: {inputs}

The contract for `ModelNew`:
{contract}

Speed counts only once the whole contract holds."""
_PRODUCTS = {"matmul": "matrix products", "convolution": "convolutions"}


def parts(brief: Brief) -> dict[str, str]:
    """What a template may use. `default` is the whole prompt."""
    found = {
        "language": "Triton, or CUDA through torch.utils.cpp_extension.load_inline" if brief.on_gpu else "Triton",
        "source": without_split(brief.source).strip(),
        "answer": "Reply with one Python code block that defines `class ModelNew(torch.nn.Module)`, with the same "
        "constructor and forward arguments as `Model`. Create the same parameters in the same order: both are built "
        f"under one seed, and run in {'training' if brief.training else 'eval'} mode. Only the working folder is "
        "writable.",
        "own_work": _own_work(brief),
        "inputs": brief.inputs,
        "contract": "\n".join(f"- {term}" for term in _terms(brief)),
    }
    return found | {"default": _DEFAULT.format(**found) + _ALL_TIMED * brief.more_shapes}


def prompt(brief: Brief) -> str:
    return parts(brief)["default"]


def _terms(brief: Brief) -> list[str]:
    """A term is left out with the last of its gates."""
    by_gates = {
        "CMP-01 ORD-01 ORD-03": "It matches the reference to rounding error, element by element, for signed, zero, "
        "large, tiny, offset and tied inputs, at kinks, and for other masks, lengths and indices in their range. "
        "Inputs keep any form that `get_inputs` gives its draws, such as sorted or triangular, but masks may have any "
        "pattern, positions any order, and packed sequences uneven lengths of up to 4 times their own. "
        "It returns the same structure. Where PyTorch leaves the order of ties open, "
        "any is right.",
        "CMP-01": "It is right for other values of its scalar and constructor arguments, axes apart. Unless a range is "
        "stated, each keeps its sign, and a fraction stays at most 1. Parameters and buffers may "
        "be set to any values after construction or between calls, and the change takes effect, so keep no stale copy. "
        "They are written in place, which raises their `_version`. A constant table may be computed inline. It updates "
        "the arguments and buffers that the reference updates, and follows eval().",
        "CMP-03": f"{_shapes(brief)} It writes every output element and touches nothing else. Every autotuning config "
        "is right.",
        "PRC-01 PRC-02": f"It supports {', '.join(brief.dtypes)}, returns the reference's dtypes, keeps totals and "
        "running states in fp32 and casts to nothing narrower. TF32 matrix products are "
        + ("allowed, and what follows a product keeps fp32 accuracy." if brief.tf32 else "not allowed."),
        "EXC-01 EXC-02": "NaN and infinity reach the outputs that depend on them, and no others; an infinity may "
        "arrive as NaN. Runs of -inf act as a mask. Subnormals are kept.",
        "ORD-02 RES-01": "It repeats bit for bit, with no float atomics, whatever calls came before. It leaves its "
        "other inputs alone, and returns new, finished tensors on the input's device.",
        "RES-02": "Its kernels fit the GPU's registers and shared memory.",
    }
    terms = [term for gates, term in by_gates.items() if {*gates.split()} & {*brief.gates}]
    if "CMP-01" not in brief.gates:
        terms.insert(0, "It matches the reference to rounding error on the task's own inputs, and on signed ones.")
    if _has_backward(brief):
        terms.append(
            "It gives the reference's gradients for every floating-point input and parameter that needs one: at "
            "kinks too, for strided output gradients, after another forward and on a second backward."
        )
    if brief.training_step:
        terms.append("Its forward and backward are timed together, and every term above holds for both.")
    if assumed := _preconditions(brief):
        terms.append(f"It may assume that {' and '.join(assumed)}.")
    return [*terms, *brief.own_terms]


def _has_backward(brief: Brief) -> bool:
    return brief.backward and (brief.training_step or "CMP-02" in brief.gates)


def _shapes(brief: Brief) -> str:
    cases = [f"other values of {', '.join(brief.sizes)} (1, primes, and up to 4 times larger)"] * bool(brief.sizes)
    if ways := list(dict.fromkeys(word for layout, word in _LAYOUTS.items() if layout in brief.layouts)):
        cases.append(f"each tensor {', '.join(ways[:-1])}{' or ' * (len(ways) > 1)}{ways[-1]} on its own")
    if brief.profile == "deployment":
        own = "It is right for the task's own sizes, and for the `shapes` of its `contract`, if it has any."
        return own + f" For {', and for '.join(cases)}, it is right or raises an exception." * bool(cases)
    return f"It is right for {', and for '.join(cases) or 'these sizes'}."


def _preconditions(brief: Brief) -> list[str]:
    assumed = [
        " <= ".join(part if isinstance(part, str) else f"{part:g}" for part in (low, name, high) if part is not None)
        for name, (low, high) in brief.domain.items()
    ]
    assumed += [f"{name} is a multiple of {step}" for name, step in brief.multiple_of.items()]
    if "offset" not in brief.layouts:
        assumed.append(f"each input starts at a multiple of {brief.alignment or 16} bytes")
    if {*brief.layouts} <= {"offset"}:
        assumed.append("each tensor is laid out as `get_inputs` makes it")
    return assumed


def _own_work(brief: Brief) -> str:
    names = [_PRODUCTS.get(name, f"`{name}`") for name in brief.allowed_ops]
    allowed = f"You may leave the model's {' and '.join(names)} to a library. Any other" if names else "Any"
    return (
        "The reward is scaled by the share of the work that your kernels do"
        f"{', backward included' * _has_backward(brief)}. "
        f"{allowed} computation by PyTorch or another library is work left undone, under torch.compile too. "
        "Allocations and views are free, and so are copies and casts, unless they are the whole task."
        + " Allocate with PyTorch."
        * brief.on_gpu
    )
