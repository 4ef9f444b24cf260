"""Write two callables and their example inputs out as a problem's folder and a candidate."""

import hashlib
import inspect
import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernel_contract.core.candidate import Candidate
from kernel_contract.core.contract import parse_contract
from kernel_contract.core.errors import Unscorable
from kernel_contract.functions.excerpt import Shipment, ship
from kernel_contract.functions.origins import Unsendable
from kernel_contract.functions.sizes import Sizes, sizes_of
from kernel_contract.tasks.examples import CODE, EXAMPLES, EXCERPT

_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.Tensor, torch.nn.Parameter)
_MODEL = """
class {name}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.function = {excerpt}._make()
        self.to(torch.empty(0).device)

    def forward(self, {inputs}):
        return self.function({arguments})
"""
_WITHOUT_GRADIENTS = """
def detached(*inputs):
    flat, structure = torch.utils._pytree.tree_flatten(inputs)
    return structure.unflatten([x.detach() if place in {places} else x for place, x in enumerate(flat)])
"""
_PROBLEM = """\
import torch
from kernel_contract.tasks import examples

FOLDER = {folder!r}
examples.excerpt(FOLDER)
contract = {contract!r}
{sizes}
{model}

def get_inputs():
    return examples.fitted(FOLDER, {passed})


def get_init_inputs():
    return []
"""


def write(
    candidate: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: list[Any],
    contract: dict[str, Any],
    root: Path,
) -> tuple[Path, Candidate]:
    """Gives the problem's file, in a new folder under `root`. Raises TypeError or ValueError."""
    names = _names((reference, candidate), len(inputs))
    for name, value in zip(names, inputs, strict=True):
        _check_plain(name, value)
    flat = tree_leaves(inputs)
    if not any(isinstance(x, torch.Tensor) for x in flat):
        raise ValueError("give the example inputs after the two functions; at least one must be a tensor")
    theirs, ours = _shipped("candidate", candidate), _shipped("reference", reference)
    sizes = sizes_of(names, inputs)
    wanted = [isinstance(x, torch.Tensor) and x.requires_grad for x in flat]
    contract = _checked({"backward": any(wanted)} | contract, sizes, names)

    floats = {place for place, x in enumerate(flat) if isinstance(x, torch.Tensor) and x.is_floating_point()}
    constant = {place for place in floats if not wanted[place] and any(wanted)}
    listed = ", ".join(names)

    def model(name: str, excerpt: str) -> str:
        arguments = f"*detached({listed})" if constant else listed
        text = _MODEL.format(name=name, excerpt=excerpt, inputs=listed, arguments=arguments)
        return _WITHOUT_GRADIENTS.format(places=constant) * bool(constant) + text

    on_host = tree_map_only(torch.Tensor, lambda x: x.detach().to("cpu", copy=True), inputs)
    torch.save({"inputs": on_host, "dims": sizes.dims, "bounds": sizes.bounds}, examples := io.BytesIO())
    files = {f"{CODE}/{name}": data for name, data in ours.files.items()} | {EXAMPLES: examples.getvalue()}
    # A judge knows a task by its source, which holds this name.
    digest = hashlib.sha256(repr((contract, names, constant, list(files))).encode())
    for data in files.values():
        digest.update(data)
    folder = root / digest.hexdigest()[:16]
    problem = f"{getattr(reference, '__name__', type(reference).__name__).strip('<>')}.py"
    files[problem] = _PROBLEM.format(
        folder=str(folder),
        contract=contract,
        sizes="\n".join(f"{name} = {size}" for name, size in sizes.values.items()),
        model=model("Model", "examples.excerpt(FOLDER)"),
        passed=", ".join(f"{name}={name}" for name in sizes.values),
    ).encode()
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    source = f"import torch\nimport {EXCERPT}\n{model('ModelNew', EXCERPT)}"
    own = Candidate(source, "ModelNew", tuple(theirs.files.items()), tuple(theirs.code.items()), trusted=True)
    return folder / problem, own


def _shipped(role: str, value: Callable[..., Any]) -> Shipment:
    if not callable(value):
        raise TypeError(f"the {role} must be a function or a module, not {type(value).__name__}")
    try:
        return ship(value, with_kernels=role == "candidate")
    except Unsendable as cause:
        raise ValueError(f"the {role} cannot be sent to another process: {cause}") from None


def _names(callables: tuple[Callable[..., Any], ...], count: int) -> list[str]:
    for each in callables:
        with suppress(TypeError, ValueError):  # PyTorch's own have no signature.
            found = inspect.signature(each.forward if isinstance(each, torch.nn.Module) else each).parameters.values()
            names = [one.name for one in found if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
            if len(names) >= count and not {"self", "detached"} & {*names}:
                return names[:count]
    return [f"input{place}" for place in range(count)]


def _check_plain(name: str, value: object) -> None:
    if type(value) in (list, tuple, dict):
        for item in value.values() if isinstance(value, dict) else value:  # type: ignore[attr-defined]
            _check_plain(name, item)
    elif type(value) not in _PLAIN or (isinstance(value, torch.Tensor) and value.layout != torch.strided):
        raise TypeError(
            f"the input {name} holds a {type(value).__name__}. Inputs are dense tensors, numbers, strings, dtypes and "
            "None, or lists, tuples and dicts of those; bind anything else with functools.partial"
        )


def _checked(contract: dict[str, Any], sizes: Sizes, names: list[str]) -> dict[str, Any]:
    """As plain values, with each size under its first name."""
    try:
        given = parse_contract(contract).model_dump(exclude_defaults=True)
    except Unscorable as cause:
        raise ValueError(str(cause).removeprefix("the problem's ")) from None

    def known(name: str, *others: str) -> str:
        if name not in (*sizes.aliases, *others):
            raise ValueError(f"{name} is no size of the inputs; the choices are {', '.join((*others, *sizes.aliases))}")
        return name if name in others else sizes.aliases[name]

    for key, others in (("domain", names), ("multiple_of", ()), ("reduced", ())):
        given[key] = {known(name, *others): value for name, value in given.get(key, {}).items()}
    given["domain"] = {name: tuple(map(_finite, bounds)) for name, bounds in given["domain"].items()}
    given["shapes"] = [{known(name): size for name, size in shape.items()} for shape in given.get("shapes", ())]
    given["fixed"] = list(dict.fromkeys([*map(known, given.get("fixed", ())), *sizes.fixed]))
    return {key: value for key, value in given.items() if value or key in ("layouts", "allowed_ops")}


def _finite(bound: float | None) -> float | None:
    return None if bound is None or abs(bound) == torch.inf else bound
