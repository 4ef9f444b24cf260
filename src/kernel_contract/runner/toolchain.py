"""Make up for what this machine's CUDA toolkit lacks, and for flags that its PyTorch has outgrown."""

import os
import re
from pathlib import Path

import torch
from triton.backends.nvidia import driver

_WHEELS = Path(torch.__file__).parents[1] / "nvidia"
_OLD_STANDARD = re.compile(r"--?std=c\+\+1[147]")


def find_headers() -> None:
    """They are searched last. PyTorch's own need cuSPARSE's, which a small toolkit lacks and its wheels have."""
    os.environ["CPLUS_INCLUDE_PATH"] = os.pathsep.join(map(str, sorted(_WHEELS.glob("*/include"))))


def compile_flags(flags: list[str] | None) -> list[str]:
    """PyTorch names the oldest standard that its headers take."""
    return [flag for flag in flags or [] if not _OLD_STANDARD.fullmatch(flag)]


def link_flags(flags: list[str] | None) -> list[str]:
    """The driver and the wheels' libraries have only versioned names, which `-l` does not find."""

    def found(flag: str) -> str:
        if not flag.startswith(("-lcu", "-lnv")) or flag.startswith("-lcudart"):
            return flag
        if flag == "-lcuda":
            return str(Path(driver.libcuda_dirs()[0], "libcuda.so.1"))
        return str(min(_WHEELS.glob(f"*/lib/lib{flag[2:]}.so.*"), default=flag))

    return list(map(found, flags or []))
