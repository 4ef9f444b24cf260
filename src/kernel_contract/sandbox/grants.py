"""What a runner may see: its environment variables, and the files that Python, CUDA and compilers need."""

import importlib.util
import os
import shutil
import site
import sys
import sysconfig
from pathlib import Path

from kernel_contract.sandbox import headers

_INHERITED = (
    "LD_LIBRARY_PATH",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUTLASS_DIR",
    "CUDA_DEVICE_ORDER",
    "CC",
    "CXX",
    "TRITON_LIBCUDA_PATH",
    "PYTHONPYCACHEPREFIX",
    "KCONTRACT_READABLE",
)
_TREES = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include")
_SYSTEM = (
    "/usr/local/nvidia",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/dev/urandom",
    "/dev/random",
    "/proc/self",
    "/proc/cpuinfo",
    "/proc/meminfo",
    "/proc/devices",
    "/proc/modules",
    "/proc/filesystems",
    "/proc/driver/nvidia",
    "/proc/sys/vm",
    "/sys/bus/pci",
    "/sys/devices",
    "/sys/module",
)
# This package holds the solutions, and fla implements the held-out family.
_HIDDEN_PACKAGES = ("kernel_contract", "fla")


def environment(gpu: str) -> dict[str, str]:
    """The whole environment of the fork server. `gpu` is the value for CUDA_VISIBLE_DEVICES."""
    return {
        **{name: os.environ[name] for name in _INHERITED if name in os.environ},
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]),
        "LANG": "C.UTF-8",
        "USER": "runner",  # Inductor asks for the user's name, and a runner cannot read /etc/passwd.
        "CUDA_VISIBLE_DEVICES": gpu,
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Asking whether there is a GPU must not start CUDA before the fork.
        # A child hangs if its parent ever started a thread pool.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "HELION_AUTOTUNE_EFFORT": "none",  # A search takes minutes. A kernel's own configs are still used.
        "MAX_JOBS": "4",
        headers.VARIABLE: str(headers.folder_here()),
    }


def _package_folders(names: tuple[str, ...]) -> list[Path]:
    specs = [importlib.util.find_spec(name) for name in names]
    return [Path(folder).resolve() for spec in specs if spec for folder in spec.submodule_search_locations or ()]


def readable() -> list[Path]:
    # A prefix can be the user's project folder, so only its standard trees are granted.
    prefixes = {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix}
    paths = [Path(prefix, tree) for prefix in prefixes for tree in _TREES]
    paths += map(Path, [*_SYSTEM, *site.getsitepackages(), site.getusersitepackages()])
    paths += _package_folders(("torch", "triton", "numpy", "nvidia"))
    paths += Path("/usr/local").glob("cuda*")
    paths += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH", headers.VARIABLE) if os.environ.get(name)]
    paths.append(Path(os.environ.get("CUTLASS_DIR") or "/usr/local/cutlass"))
    for folder in map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        paths += folder.glob("*.so*") if folder.is_absolute() else ()
    paths += map(Path, filter(None, os.environ.get("KCONTRACT_READABLE", "").split(os.pathsep)))
    for tool in ("nvcc", "ninja", os.environ.get("CC", "gcc"), os.environ.get("CXX", "c++")):
        if found := shutil.which(tool):
            paths.append(Path(found))
    if nvcc := shutil.which("nvcc"):
        paths += [Path(nvcc).resolve().parents[1] / tree for tree in (*_TREES, "nvvm", "targets")]
    return paths


def writable(scratch: Path) -> list[Path]:
    # CUDA names its threads through /proc/self/task.
    return [scratch, Path("/dev/null"), Path("/dev/zero"), Path("/proc/self/task"), *Path("/dev").glob("nvidia*")]


def hidden() -> list[Path]:
    return _package_folders(_HIDDEN_PACKAGES)
