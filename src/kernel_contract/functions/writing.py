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
from kernel_contract.core.contract import Contract, parse_contract
from kernel_contract.core.errors import Unscorable
from kernel_contract.core.tensors import dtype_name
from kernel_contract.functions.excerpt import Shipment, ship
from kernel_contract.functions.origins import Unsendable
from kernel_contract.functions.sizes import Sizes, sizes_of
from kernel_contract.functions.ties import tied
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
    inputs = [_plain(name, value) for name, value in zip(names, inputs, strict=True)]
    flat = tree_leaves(inputs)
    if not any(isinstance(x, torch.Tensor) for x in flat):
        raise ValueError("give the example inputs after the two functions; at least one must be a tensor")
    theirs, ours = _shipped("candidate", candidate), _shipped("reference", reference)
    wanted = [isinstance(x, torch.Tensor) and x.requires_grad for x in flat]
    given = _parsed({"backward": any(wanted)} | contract)
    sizes = sizes_of(names, inputs, tied(reference, inputs), {name: high for name, (_, high) in given.domain.items()})
    contract = _renamed(given, sizes, names)
    _check_examples(contract, sizes, dict(zip(names, inputs, strict=True)))

    floats = {place for place, x in enumerate(flat) if isinstance(x, torch.Tensor) and x.is_floating_point()}
    constant = {place for place in floats if not wanted[place] and any(wanted)}
    listed = ", ".join(names)

    def model(name: str, excerpt: str) -> str:
        arguments = f"*detached({listed})" if constant else listed
        text = _MODEL.format(name=name, excerpt=excerpt, inputs=listed, arguments=arguments)
        return _WITHOUT_GRADIENTS.format(places=constant) * bool(constant) + text

    on_host = tree_map_only(torch.Tensor, lambda x: x.detach().to("cpu", copy=True), inputs)
    stored = {"inputs": on_host, "sizes": sizes.values, "dims": sizes.dims, "bounds": sizes.bounds}
    torch.save(stored, examples := io.BytesIO())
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


def _plain(name: str, value: Any) -> Any:
    if type(value) is dict:
        return {key: _plain(name, item) for key, item in value.items()}
    if type(value) in (list, tuple, torch.Size):
        return (list if type(value) is list else tuple)(_plain(name, item) for item in value)
    if type(value) not in _PLAIN or (isinstance(value, torch.Tensor) and value.layout != torch.strided):
        raise TypeError(
            f"the input {name} holds a {type(value).__name__}. Inputs are dense tensors, numbers, strings, dtypes and "
            "None, or lists, tuples and dicts of those; bind anything else with functools.partial"
        )
    return value


def _parsed(contract: dict[str, Any]) -> Contract:
    try:
        return parse_contract(tree_map_only(torch.dtype, dtype_name, contract))
    except Unscorable as cause:
        raise ValueError(str(cause).removeprefix("the problem's ")) from None


def _renamed(contract: Contract, sizes: Sizes, names: list[str]) -> dict[str, Any]:
    """As plain values, with each size under its first name."""
    given = contract.model_dump(exclude_defaults=True)

    def known(name: str, *others: str) -> str:
        if name not in (*sizes.aliases, *others):
            raise ValueError(f"{name} is no size of the inputs; the choices are {', '.join((*others, *sizes.aliases))}")
        return name if name in others else sizes.aliases[name]

    def merged(entries: dict[str, Any], *others: str) -> dict[str, Any]:
        first: dict[str, str] = {}
        for name, value in entries.items():
            if entries[other := first.setdefault(known(name, *others), name)] != value:
                raise ValueError(f"{other} and {name} are one size, since they are equal in the examples")
        return {size: entries[name] for size, name in first.items()}

    for key, others in (("domain", names), ("multiple_of", ()), ("reduced", ())):
        given[key] = merged(given.get(key, {}), *others)
    given["domain"] = {name: tuple(map(_finite, bounds)) for name, bounds in given["domain"].items()}
    given["shapes"] = list(map(merged, given.get("shapes", ())))
    given["fixed"] = list(dict.fromkeys([*map(known, given.get("fixed", ())), *sizes.fixed]))
    return {key: value for key, value in given.items() if value or key in ("layouts", "allowed_ops")}


def _check_examples(contract: dict[str, Any], sizes: Sizes, inputs: dict[str, Any]) -> None:
    for shape in (sizes.values, *contract.get("shapes", ())):
        for name, size in shape.items():
            if size % (step := contract.get("multiple_of", {}).get(name, 1)):
                raise ValueError(f"{name} is {size}, and the contract says that it is a multiple of {step}")
    for name, (low, high) in contract.get("domain", {}).items():
        for x in tree_leaves((sizes.values | inputs)[name]):
            if isinstance(x, torch.Tensor | int | float):
                x = torch.as_tensor(x).detach()
                x = x.float() if x.element_size() == 1 else x
                if (low is not None and (x < low).any()) or (high is not None and (x > high).any()):
                    raise ValueError(f"in the examples, {name} lies outside its domain {low, high}")


def _finite(bound: float | None) -> float | None:
    return None if bound is None or abs(bound) == torch.inf else bound
