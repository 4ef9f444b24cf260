"""A solution as SOL-ExecBench and FlashInfer-Bench store it: files, an entry point and a calling convention."""

import json
from collections import Counter
from pathlib import PurePosixPath

from pydantic import BaseModel, ValidationError, field_validator

from kernel_contract.core.errors import Refused, first_fault

FOLDER = "solution"  # Its files lie there, beside the candidate's module and on the import path.
OUTPUTS = "get_outputs"  # The task's function that makes its outputs, by name, from all its arguments.
_COMPILED = (".cu", ".cpp", ".cc", ".cxx", ".c")

_MODEL = """\
import importlib
import os

import torch
{load}
if not callable(function := getattr(module, {function!r}, None)):
    raise ImportError({missing!r})


class ModelNew(torch.nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.sizes = sizes

    def forward(self, *inputs):
        if {passes_outputs}:
            if not get_outputs:
                raise TypeError("the solution is passed its outputs, and the task has no get_outputs to make them")
            result = get_outputs(*self.sizes, *inputs)
            function(*inputs, *result.values())
            result = tuple(result.values())
        else:
            result = function(*inputs)
            if get_outputs and isinstance(result, dict):
                result = tuple(result[name] for name in get_outputs(*self.sizes, *inputs))
        return result[0] if get_outputs and isinstance(result, tuple | list) and len(result) == 1 else result


get_outputs = None
"""
_BUILD = """\
import torch.utils.cpp_extension

folder = os.path.join(os.path.dirname(__file__), {folder!r})
module = torch.utils.cpp_extension.load(
    "solution_extension",
    [os.path.join(folder, path) for path in {paths!r}],
    extra_cflags={options.cflags!r},
    extra_cuda_cflags={options.cuda_cflags!r},
    extra_ldflags={options.ld_flags!r},
    extra_include_paths=[folder, *(
        os.path.join(os.environ.get("CUTLASS_DIR", "/usr/local/cutlass"), path)
        for path in ("include", "tools/util/include")
    )],
    with_cuda=True,
)"""


class _File(BaseModel):
    path: str
    content: str

    @field_validator("path")
    @classmethod
    def _inside(cls, given: str) -> str:
        path = PurePosixPath(given.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or given[1:2] == ":":
            raise ValueError(f"{given!r} leaves the solution's folder")
        if not path.parts or not given.isprintable():
            raise ValueError(f"{given!r} is no file's name")
        return str(path)


class _CompileOptions(BaseModel):
    cflags: list[str] = []
    cuda_cflags: list[str] = ["-O3", "--use_fast_math"]
    ld_flags: list[str] = ["-lcuda"]


class _Spec(BaseModel):
    entry_point: str
    destination_passing_style: bool = True
    binding: str | None = None
    compile_options: _CompileOptions | None = None


class Solution(BaseModel):
    spec: _Spec
    sources: list[_File]

    @property
    def files(self) -> dict[str, str]:
        return {file.path: file.content.removeprefix("\ufeff") for file in self.sources}

    def model_source(self) -> str:
        """A module that defines `ModelNew`. The task's `get_outputs` may be added at its end."""
        given, _, function = self.spec.entry_point.rpartition("::")
        path, files = PurePosixPath(given.replace("\\", "/")), self.files
        if not (given and function.isidentifier()):
            raise Refused(f"the solution's entry_point is {self.spec.entry_point!r}, and should be file::function")
        if str(path) not in files:
            raise Refused(f"the solution's entry point is in {given}, and its sources are {', '.join(files) or 'none'}")
        taken = Counter(file.path for file in self.sources)
        taken.update({str(parent) for name in files for parent in PurePosixPath(name).parents})
        if twice := [name for name, count in taken.items() if count > 1]:
            raise Refused(f"the solution has two sources at {twice[0]}")
        if path.suffix == ".py":
            load = f"module = importlib.import_module({'.'.join(path.with_suffix('').parts)!r})"
        elif path.suffix not in _COMPILED:
            raise Refused(f"the solution's entry point is in {given}, which is neither Python, C++ nor CUDA")
        elif self.spec.binding not in (None, "torch"):
            raise Refused(f"the solution's binding is {self.spec.binding}, and only torch is supported")
        else:
            options = self.spec.compile_options or _CompileOptions(cuda_cflags=[], ld_flags=[])
            paths = [name for name in files if name.endswith(_COMPILED)]
            load = _BUILD.format(folder=FOLDER, paths=paths, options=options)
        return _MODEL.format(
            load=load,
            function=function,
            missing=f"{given} has no function {function}, which is the solution's entry point",
            passes_outputs=self.spec.destination_passing_style,
        )


def read_solution(text: str) -> Solution | None:
    """None if the text is not meant as one."""
    if not text.lstrip().startswith("{"):
        return None
    try:
        return Solution.model_validate(json.loads(text))
    except ValidationError as error:
        raise Refused(f"the solution is malformed: {first_fault(error)}") from None
    except (ValueError, RecursionError) as error:
        if '"spec"' in text or '"sources"' in text:
            raise Refused(f"the solution is not valid JSON: {error}") from None
    return None
