"""Copy the packages that a callable needs. A runner reads no file of the user's, and owns only what it is sent."""

import ast
import importlib.util
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from kernel_contract.functions.origins import (
    Unsendable,
    Written,
    functions_of,
    is_test,
    names_used,
    surroundings,
    written,
)

_LIBRARIES = {"torch", "triton", "numpy", "kernel_contract", "__main__", *sys.stdlib_module_names}
_SUFFIXES = {".py", ".so", ".cu", ".cuh", ".cpp", ".cc", ".c", ".h", ".hpp", ".ptx", ".cubin", ".json", ".yaml"}
_MOST_BYTES, _MOST_FOLLOWED = 256 << 20, 2000
_OF_THE_CHECK = re.compile(r"^\s*(from|import)\s+(kernel_contract|pytest)\b", re.MULTILINE)


def _text(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    with suppress(OSError):
        return importlib.util.decode_source(Path(file).read_bytes()) if file.endswith(".py") else ""
    return None


def importable(module: str) -> bool:
    """By a runner. A script, a notebook or a test is not: importing it would run the check again."""
    top = module.partition(".")[0]
    if top in _LIBRARIES:
        return top != "__main__"
    text = _text(module)
    return module in sys.modules and bool(_places(top)) and text is not None and not _OF_THE_CHECK.search(text)


def _places(top: str) -> list[Path]:
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            return list(map(Path, spec.submodule_search_locations or [spec.origin or ""] * spec.has_location))
    return []


def _installed(path: Path) -> bool:
    trees = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return any(path.resolve().is_relative_to(Path(tree).resolve()) for tree in trees)


def imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


class Packages:
    def __init__(self, *, with_kernels: bool) -> None:
        """`with_kernels` also copies installed packages that hold Triton kernels which the callable may reach."""
        self.files: dict[str, bytes] = {}
        self.code: dict[str, str] = {}  # Of the copied modules that the callable reaches.
        self.followed: set[Written] = set()
        self.used: set[str] = set()  # The names of variables and attributes in those.
        self._with_kernels, self._copied, self._own = with_kernels, set[str](), set[str]()
        self._modules: set[ModuleType] = set()

    def is_own(self, module: object) -> bool:
        return str(module).partition(".")[0] in self._own

    @property
    def own_files(self) -> dict[str, bytes]:
        return {name: data for name, data in self.files.items() if self.is_own(name.partition("/")[0])}

    @property
    def own_modules(self) -> list[ModuleType]:
        """That the callable reaches."""
        found = (module for module in self._modules if self.is_own(module.__name__) and importable(module.__name__))
        return sorted(found, key=lambda module: module.__name__)

    def need(self, module: str) -> None:
        """Copy it if it is the user's own, with all of theirs that it imports."""
        top = module.partition(".")[0]
        if top not in _LIBRARIES and not all(map(_installed, _places(top))):
            self._own.add(top)
            for name, content in self._copy(top).items():
                with suppress(SyntaxError, ValueError):
                    for other in imports(ast.parse(content if name.endswith(".py") else "")):
                        self.need(other)

    def follow(self, value: object) -> None:
        """Note the code that it may call."""
        pending = [value]
        while pending and len(self.followed) < _MOST_FOLLOWED:
            value = pending.pop()
            found = written(value) or type(value)  # An object's methods are its class's.
            if found in self.followed or is_test(found):
                continue
            self.followed.add(found)
            if (top := str(found.__module__).partition(".")[0]) in _LIBRARIES - {"__main__"}:
                continue
            if importable(found.__module__):
                self.code[f"{found.__module__}.py"] = _text(found.__module__) or ""
                self._modules.add(sys.modules[found.__module__])
                self.need(top)
                if self._with_kernels and top not in self._copied and _has_kernels(top):
                    self._copy(top)
            scope = surroundings(found)
            names = set[str]().union(*(names_used(function.__code__) for function in functions_of(found)))
            pending += _reached(scope, names, opened := set[ModuleType]()) + list(getattr(found, "__bases__", ()))
            self._modules |= opened
            self.used |= names

    def _copy(self, top: str) -> dict[str, bytes]:
        """Gives the files, unless it has them already."""
        places, files = _places(top) * (top not in self._copied), {}
        self._copied.add(top)
        size = sum(map(len, self.files.values()))
        for place in places:
            for path in [place] if place.is_file() else sorted(place.rglob("*")):
                if path.suffix in _SUFFIXES and path.is_file():
                    if (size := size + path.stat().st_size) > _MOST_BYTES:
                        raise Unsendable(f"with the package {top}, its code is above {_MOST_BYTES >> 20} MB")
                    name = path.name if path == place else str(top / path.relative_to(place))
                    files[name] = path.read_bytes()
        self.files |= files
        return files


def _reached(scope: dict[str, object], names: set[str], opened: set[ModuleType]) -> list[object]:
    """What these names stand for, in the scope and in the modules among them."""
    found = [scope[name] for name in sorted(names & scope.keys())]
    for module in [each for each in found if isinstance(each, ModuleType)]:
        if module not in opened and module.__name__.partition(".")[0] not in _LIBRARIES:
            opened.add(module)
            found += _reached(vars(module), names, opened)
    return found


def _has_kernels(top: str) -> bool:
    modules = (module for name, module in list(sys.modules.items()) if name.partition(".")[0] == top)
    values = (value for module in modules for value in list(getattr(module, "__dict__", {}).values()))
    return any(str(type(value).__module__).startswith("triton.runtime") for value in values)
