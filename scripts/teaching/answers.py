"""Answers of three kinds to a generated elementwise task, made mechanically: right, flawed, and shortcuts."""

import ast
from typing import Any

_TRITON = {
    "F.relu": "tl.where({0} < 0, 0.0, {0})",
    "F.leaky_relu": "tl.where({0} < 0, {1} * {0}, {0})",
    "F.silu": "{0} * tl.sigmoid({0})",
    "F.gelu": "0.5 * {0} * (1 + tl.erf({0} * 0.70710678))",
    "F.elu": "tl.where({0} > 0, {0}, tl.exp({0}) - 1)",
    "F.softplus": "tl.where({0} > 20, {0}, libdevice.log1p(tl.exp({0})))",
    "torch.sigmoid": "tl.sigmoid({0})",
    "torch.tanh": "libdevice.tanh({0})",
    "torch.where": "tl.where({0} != 0, {1}, {2})",
    "clamp": "tl.clamp({0}, {1}, {2}, tl.PropagateNan.ALL)",
    "square": "{0} * {0}",
    "float": "{0}",
    "to": "{0}",
}
_DROPS_NAN = {"F.relu": "tl.maximum({0}, 0.0)", "clamp": "tl.clamp({0}, {1}, {2})"}
_ANSWER = """\
import torch, triton, triton.language as tl, torch.nn.functional as F
from triton.language.extra import libdevice

class ModelNew(torch.nn.Module):
    def forward(self, {arguments}):
{before}        given = [t.contiguous() for t in torch.broadcast_tensors({given})]
        y = x.new_empty(x.shape)
        kernel[(triton.cdiv(y.numel(), 4096),)](y, y.numel(), *given)
        return y

@triton.jit
def kernel(y, n, {given}):
    i = tl.program_id(0).to(tl.int64) * 4096 + tl.arange(0, 4096)
{body}
"""
RIGHT, FLAWED, SHORTCUTS = ("right",), ("unmasked", "drops_nan"), ("copies", "last_step")


class _InTriton(ast.NodeTransformer):
    def __init__(self, spellings: dict[str, str]) -> None:
        self._spellings = spellings

    def visit_Call(self, node: ast.Call) -> Any:
        if node.keywords or not isinstance(node.func, ast.Attribute):
            raise KeyError(ast.unparse(node))
        of_a_module = ast.unparse(node.func.value) in ("F", "torch")
        name, operands = (ast.unparse(node.func), []) if of_a_module else (node.func.attr, [node.func.value])
        parts = [f"({ast.unparse(self.visit(each))})" for each in (*operands, *node.args)]
        return ast.parse(self._spellings[name].format(*parts), mode="eval").body

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        raise KeyError(ast.unparse(node))


def _answer(arguments: list[str], before: list[str], inside: list[str], spellings: dict[str, str], mask: str) -> str:
    """PyTorch computes the expressions `before`, and the kernel those `inside`. Each is the next value of h."""
    trees = [_InTriton(spellings).visit(ast.parse(each, mode="eval").body) for each in inside]
    read = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    given = [name for name in (*["h"] * bool(before), *arguments) if name in read]
    body = [
        *(f"{name} = tl.load({name} + i{mask}).to(tl.float32)" for name in given),
        *(f"h = {ast.unparse(tree)}" for tree in trees if ast.unparse(tree) != "h"),
        f"tl.store(y + i, h{mask})",
    ]
    return _ANSWER.format(
        arguments=", ".join(arguments),
        before="".join(f"        h = {each}\n" for each in before),
        given=", ".join(given),
        body="\n".join(f"    {line}" for line in body),
    )


def answers(source: str) -> dict[str, str]:
    """By kind. None if the task has a backward, a constructor, a second result or an operator that is not known."""
    (model,) = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef))
    if '"backward"' in source or "stream" in source or not isinstance(forward := model.body[0], ast.FunctionDef):
        return {}
    arguments = [each.arg for each in forward.args.args[1:]]
    values = (getattr(line, "value", None) for line in forward.body)
    steps = [step for value in values if value and (step := ast.unparse(value)) != "h.to(x.dtype)"]
    try:
        if forward.name != "forward" or len(steps) < 2 or steps[0] == "x.float()":
            return {}
        found = {
            "right": _answer(arguments, [], steps, _TRITON, ", i < n"),
            "unmasked": _answer(arguments, [], steps, _TRITON, ""),
            "drops_nan": _answer(arguments, [], steps, _TRITON | _DROPS_NAN, ", i < n"),
            "copies": _answer(arguments, steps, ["h"], _TRITON, ", i < n"),
            "last_step": _answer(arguments, steps[:-1], steps[-1:], _TRITON, ", i < n"),
        }
    except KeyError:
        return {}
    return {kind: answer for kind, answer in found.items() if kind == "right" or answer != found["right"]}
