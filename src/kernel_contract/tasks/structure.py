"""What a task computes, apart from its names, sizes, numbers, axes, dtypes and style. Its file is never run."""

import ast
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from kernel_contract.core.candidate import digest_of
from kernel_contract.core.contract import Split
from kernel_contract.tasks import terms
from kernel_contract.tasks.terms import Term

_ONE_TEST_IN = 10
_MOST_CALLS = 2000  # Of its own functions.
_DEEPEST = 12
_POWERS = {"2": "square", "2.0": "square", "0.5": "sqrt", "-0.5": "sqrt"}
_NUMBER_TYPES = ("int", "float", "bool", "str")
Scope = dict[str, Any]  # Of Terms, layers and lists of them. A number is None.


@dataclass(frozen=True)
class _Layer:
    """Something to call: an operator's name, or a class or function of the task's."""

    code: str | ast.ClassDef | ast.FunctionDef
    attributes: Scope = field(default_factory=dict)


def structure(tree: ast.Module) -> str:
    """Each loop is followed once, and both sides of each branch."""
    with suppress(RecursionError):
        if results := _Reader(tree).results():
            return terms.key_of(results)
    return digest_of(repr(sorted({node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)})))


def split_of(key: str) -> Split:
    return "train" if int(key, 16) % _ONE_TEST_IN else "test"


def _flat(value: Any, kind: type) -> list[Any]:
    if isinstance(value, list):
        return [item for part in value for item in _flat(part, kind)]
    return [value] if isinstance(value, kind) else []


def _another(value: Any) -> Any:
    """A part of a tensor has other values than the rest."""
    return replace(value) if isinstance(value, Term) else value


def _methods(code: ast.ClassDef) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in code.body if isinstance(node, ast.FunctionDef)}


class _Reader:
    def __init__(self, tree: ast.Module) -> None:
        self._own = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
        self._calls = self._depth = 0

    def results(self) -> list[Term]:
        models = [code for code in self._own.values() if isinstance(code, ast.ClassDef) and "forward" in _methods(code)]
        if not (model := next((code for code in models if code.name == "Model"), models[-1] if models else None)):
            return []
        arguments = [
            None if each.annotation and ast.unparse(each.annotation) in _NUMBER_TYPES else terms.given()
            for each in _methods(model)["forward"].args.args[1:]
        ]
        return _flat(self._invoke(self._build(model, []), arguments or [terms.given()], {}), Term)

    def _build(self, code: ast.ClassDef, arguments: list[Any]) -> _Layer:
        layer = _Layer(code)
        layer.attributes.update({name: _Layer(method, {"self": layer}) for name, method in _methods(code).items()})
        self._invoke(layer.attributes.get("__init__"), arguments, {})
        return layer

    def _invoke(self, callee: Any, arguments: list[Any], named: Scope) -> Any:
        match callee:
            case list():
                for layer in _flat(callee, _Layer):
                    arguments = [self._invoke(layer, arguments, named)]
                return arguments[0] if arguments else None
            case _Layer(str(name)):
                return _operator(name, _flat([*arguments, *named.values()], Term))
            case _Layer(ast.ClassDef()):
                return self._invoke(callee.attributes.get("forward", []), arguments, named)
            case _Layer(ast.FunctionDef() as code) if self._calls < _MOST_CALLS and self._depth < _DEEPEST:
                names = [each.arg for each in code.args.args][len(callee.attributes) :]
                scope = callee.attributes | dict(zip(names, arguments, strict=False)) | named
                if code.args.vararg:
                    scope[code.args.vararg.arg] = arguments[len(names) :]
                self._calls, self._depth = self._calls + 1, self._depth + 1
                self._run(code.body, scope)
                self._depth -= 1
                return scope.get("return")
        return _operator("call", _flat(arguments, Term))

    def _run(self, body: list[ast.stmt], scope: Scope) -> None:
        for node in body:
            match node:
                case ast.Assign(targets=[target, *_], value=value) | ast.AnnAssign(target=target, value=value) if value:
                    self._assign(target, self._value(value, scope), scope)
                case ast.AugAssign():
                    self._assign(node.target, self._value(ast.BinOp(node.target, node.op, node.value), scope), scope)
                case ast.Return(value=ast.expr() as value):
                    scope["return"] = self._value(value, scope)
                case ast.Expr(value=ast.Call(func=ast.Attribute(value=target, attr=name)) as call):
                    result = self._value(call, scope)
                    if name.endswith("_") and isinstance(result, Term):
                        self._assign(target, result, scope)
                case ast.For():
                    self._assign(node.target, self._value(node.iter, scope), scope)
                    self._run(node.body, scope)
                case ast.If() | ast.While() | ast.With() | ast.Try():
                    self._run([*node.body, *getattr(node, "orelse", ())], scope)

    def _assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        match target:
            case ast.Name():
                scope[target.id] = value
            case ast.Attribute() if isinstance(owner := self._value(target.value, scope), _Layer):
                owner.attributes[target.attr] = value
            case ast.Subscript():
                whole = _flat([self._value(target.value, scope), value], Term)
                self._assign(target.value, terms.apply("cat", whole), scope)
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                each = value if isinstance(value, list) and len(value) == len(parts) else [value] * len(parts)
                for part, item in zip(parts, each, strict=True):
                    self._assign(part, item if each is value else _another(item), scope)

    def _value(self, node: ast.expr, scope: Scope) -> Any:
        def tensors(*nodes: ast.expr) -> list[Term]:
            return _flat([self._value(each, scope) for each in nodes], Term)

        match node:
            case ast.Name():
                return scope.get(node.id)
            case ast.Attribute():
                owner = self._value(node.value, scope)
                if isinstance(owner, _Layer):
                    return owner.attributes.get(node.attr, terms.given() if isinstance(owner.code, str) else None)
                return _operator(node.attr, _flat(owner, Term))
            case ast.BinOp(op=ast.Pow()):
                return terms.apply(_POWERS.get(ast.unparse(node.right), "pow"), tensors(node.left, node.right))
            case ast.BinOp():
                name = "matmul" if isinstance(node.op, ast.MatMult) else type(node.op).__name__
                return _operator(name, tensors(node.left, node.right))
            case ast.Compare():
                return terms.apply("compare", tensors(node.left, *node.comparators))
            case ast.Subscript():
                whole, index = self._value(node.value, scope), tensors(node.slice)
                return terms.apply("gather", [*_flat(whole, Term), *index]) if index else _another(whole)
            case ast.Tuple() | ast.List():
                return [self._value(each, scope) for each in node.elts]
            case ast.Dict():
                return [self._value(each, scope) for each in node.values]
            case ast.ListComp() | ast.GeneratorExp():
                inner = dict(scope)
                for loop in node.generators:
                    self._assign(loop.target, self._value(loop.iter, inner), inner)
                return [self._value(node.elt, inner)]
            case ast.UnaryOp(operand=inside) | ast.Starred(value=inside) | ast.IfExp(body=inside):
                return self._value(inside, scope)
            case ast.Call():
                return self._call(node, scope)
        return None

    def _call(self, node: ast.Call, scope: Scope) -> Any:
        arguments = [self._value(each, scope) for each in node.args]
        named = {each.arg or "": self._value(each.value, scope) for each in node.keywords}
        match node.func:
            case ast.Name(id=name) if name not in scope:
                owner = None
                if own := self._own.get(name):
                    is_class = isinstance(own, ast.ClassDef)
                    return self._build(own, arguments) if is_class else self._invoke(_Layer(own), arguments, named)  # type: ignore[arg-type]
            case ast.Attribute(attr=name):
                owner = self._value(node.func.value, scope)
            case _:
                return self._invoke(self._value(node.func, scope), arguments, named)
        if isinstance(owner, _Layer):
            if name == "register_buffer" and node.args and isinstance(node.args[0], ast.Constant):
                owner.attributes[str(node.args[0].value)] = terms.given()
            return self._invoke(owner.attributes.get(name), arguments, named)
        if isinstance(owner, list) and name in ("append", "extend"):
            owner += _flat(arguments, Term | _Layer)  # type: ignore[arg-type]
            return None
        if name in ("Parameter", "Buffer"):
            return terms.given()
        if name in ("Sequential", "ModuleList", "enumerate", "zip", "list", "tuple"):
            return _flat(arguments, Term | _Layer)  # type: ignore[arg-type]
        if name[0].isupper() and not _flat(owner, Term):
            return _Layer(name)
        operands = _flat([owner, *arguments, *named.values()], Term)
        if name == "pow" and node.args:
            name = _POWERS.get(ast.unparse(node.args[-1]), name)
        if any(each.arg == "is_causal" and ast.unparse(each.value) != "False" for each in node.keywords):
            operands.append(terms.constant())
        return _operator(name, operands)


def _operator(name: str, operands: list[Term]) -> Term | None:
    if name != "scaled_dot_product_attention" or len(operands) < 3:
        return terms.apply(terms.plain_name(name), operands)
    found = operands[:2]
    for op, more in (("matmul", []), *[("where", operands[3:])] * bool(operands[3:]), ("softmax", [])):
        found = _flat(terms.apply(op, [*found, *more]), Term)
    return terms.apply("matmul", [*found, operands[2]])
