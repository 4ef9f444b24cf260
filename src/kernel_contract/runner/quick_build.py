"""Build a `load_inline` extension in seconds: its kernels without PyTorch's headers, and the rest with them prebuilt.

The host code still meets the real PyTorch, and the kernels the real nvcc with the candidate's flags.
"""

import hashlib
import os
import re
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch.utils import cpp_extension

from kernel_contract.runner.cuda_source import part
from kernel_contract.sandbox.headers import FLAGS, VARIABLE, prebuilt

FOLDER = "parts"  # Within the build's own.
# What PyTorch's headers would have brought along.
_DEVICE_START = "".join(f"#include <{name}>\n" for name in ("algorithm", "cfloat", "cmath", "cstdint", "limits"))
_HALVES = "#include <c10/util/Half.h>\n#include <c10/util/BFloat16.h>\n"
# What nvcc would have declared.
_HOST_START = """#include <torch/extension.h>
#include <cuda_runtime.h>
#undef __launch_bounds__
#define __launch_bounds__(...)
extern "C" unsigned __cudaPushCallConfiguration(dim3, dim3, size_t = 0, struct CUstream_st* = 0);
#define KCONTRACT_PAIR(name, A, B, R) inline R name(A a, B b) { return std::name<R>(a, b); }
#define KCONTRACT_WIDTH(name, T) KCONTRACT_PAIR(name, T, T, T) \\
    KCONTRACT_PAIR(name, unsigned T, unsigned T, unsigned T) \\
    KCONTRACT_PAIR(name, T, unsigned T, unsigned T) KCONTRACT_PAIR(name, unsigned T, T, unsigned T)
#define KCONTRACT_ALL(name) KCONTRACT_WIDTH(name, int) KCONTRACT_WIDTH(name, long) KCONTRACT_WIDTH(name, long long) \\
    inline float name(float a, float b) { return std::f##name(a, b); } \\
    inline double name(double a, double b) { return std::f##name(a, b); }
KCONTRACT_ALL(min) KCONTRACT_ALL(max)
"""
_FOR_KERNELS_ALONE = re.compile(
    r"|-O\d|--?(use_fast_math|lineinfo|expt-.*|extended-lambda|(arch|gencode|maxrregcount)=.*)"
)


def _write(path: Path, text: str) -> str:
    """A new runner for the same candidate must find nothing to rebuild."""
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.write_text(text, encoding="utf-8")
    return str(path)


def _wanted_kernels(binary: Path, kernels: frozenset[str]) -> list[str]:
    """Those that it calls and does not define, as C++ names them."""
    listing = subprocess.run(["nm", "-Cu", binary], capture_output=True, text=True, check=True).stdout
    names = (line.split(maxsplit=1)[1] for line in listing.splitlines())
    return [name for name in names if kernels & set(re.findall(r"(\w+)(?=[<(]|$)", name))]


def build(real: Callable[..., Any], options: dict[str, Any]) -> Any:
    """`options` are those of `real`, PyTorch's own build. Raises if they must be built as they are."""
    if not prebuilt(Path(os.environ[VARIABLE])).exists():
        raise FileNotFoundError("the headers are not prebuilt")
    cuda = [Path(name) for name in options["sources"] if str(name).endswith(".cu")]
    if len(cuda) != 1 or not all(map(_FOR_KERNELS_ALONE.fullmatch, options["extra_cuda_cflags"] or [])):
        raise ValueError("it has not one CUDA file, or has flags for its host code")
    if not all(re.fullmatch(r"(-O\d)?", flag) for flag in options["extra_cflags"] or []):
        raise ValueError("it has flags that the prebuilt headers lack")
    parts = part(cuda[0].read_text(encoding="utf-8"))
    (folder := Path(options["build_directory"], FOLDER)).mkdir(exist_ok=True)
    if (failed := folder / f"{hashlib.sha256(cuda[0].read_bytes()).hexdigest()}.failed").exists():
        raise ValueError("its parts have failed to build before")
    instances, first_line = folder / "instances.h", f'#line 1 "{cuda[0].name}"\n'
    if not instances.exists():
        _write(instances, "")  # In a runner, `touch` succeeds and creates nothing.
    halves = _HALVES * bool(re.search("(?i)half|bfloat16", parts.host + parts.device))
    sources = [
        *(name for name in options["sources"] if Path(name) != cuda[0]),
        _write(folder / "host_part.cpp", _HOST_START + first_line + parts.host),
        _write(
            folder / "device_part.cu", f'{_DEVICE_START}{halves}{first_line}{parts.device}\n#include "instances.h"\n'
        ),
    ]
    run_ninja = cpp_extension._run_ninja_build

    def twice(*args: Any, **kwargs: Any) -> None:
        """Only the host's code shows which instances of a template it launches."""
        run_ninja(*args, **kwargs)
        if templates := [name for name in _wanted_kernels(folder / "host_part.o", parts.kernels) if "<" in name]:
            _write(instances, "".join(f"template __global__ {name};\n" for name in templates))
            run_ninja(*args, **kwargs)
        if missing := [name for library in folder.glob("*.so") for name in _wanted_kernels(library, parts.kernels)]:
            raise ValueError(f"{missing[0]} is in neither part")

    changes = {
        "sources": sources,
        "build_directory": str(folder),
        "extra_cflags": [
            *FLAGS,
            "-Werror=return-type",
        ],  # Unoptimised, as nvcc leaves it, a missing return is harmless.
        "extra_include_paths": [os.environ[VARIABLE], *(options["extra_include_paths"] or [])],
        # Since CUDA 13, a template's stub is private to its file.
        "extra_cuda_cflags": [*(options["extra_cuda_cflags"] or []), *_shared_stubs()],
    }
    versions = cpp_extension.JIT_EXTENSION_VERSIONER.entries
    known = dict(versions)
    try:
        with patch.object(cpp_extension, "_run_ninja_build", twice):
            return real(**options | changes)
    except Exception:
        # PyTorch would take the whole for a new version at each call, and build it again.
        versions.clear()
        versions.update(known)
        _write(failed, "")
        raise


@cache
def _shared_stubs() -> list[str]:
    flag, nvcc = "--static-global-template-stub", Path(cpp_extension.CUDA_HOME or "", "bin", "nvcc")
    known = flag in subprocess.run([nvcc, "--help"], capture_output=True, text=True, check=True).stdout
    return [f"{flag}=false"] * known
