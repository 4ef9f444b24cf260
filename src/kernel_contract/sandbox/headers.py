"""PyTorch's C++ headers, precompiled once for a machine. Only this module writes them, and runners may read them."""

import fcntl
import hashlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

from kernel_contract.core.cache_folder import cache_folder

VARIABLE = "KCONTRACT_HEADERS"  # For a runner: the folder that they are in.
FLAGS = ("-O1",)  # They serve only a build with the same.


def folder_here() -> Path:
    """For this installation and this compiler."""
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    made_with = (sys.prefix, sys.version, version("torch"), FLAGS, compiler and Path(compiler).stat().st_mtime)
    return cache_folder() / f"headers-{hashlib.sha256(repr(made_with).encode()).hexdigest()[:16]}"


def prebuilt(folder: Path) -> Path:
    """g++ takes this in place of the header, or passes over it if it does not fit."""
    return folder / "torch" / "extension.h.gch"


def main(channel: socket.socket) -> None:
    """Build them, with the flags that PyTorch gives an extension. Others that come meanwhile wait for this one."""
    from torch.utils import cpp_extension

    folder = Path(os.environ[VARIABLE])
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
    if prebuilt(folder).exists():
        return
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        flags, rules = [*FLAGS, "-x", "c++-header"], Path(draft, "build.ninja")
        with patch.object(cpp_extension, "_run_ninja_build"), suppress(ImportError):  # Only its rules are wanted.
            cpp_extension.load_inline("headers", "", extra_cflags=flags, build_directory=draft)
        rules.write_text(rules.read_text().replace("-DTORCH_EXTENSION_NAME=headers", ""))
        subprocess.run(["ninja", "main.o"], cwd=draft, check=True)
        prebuilt(folder).parent.mkdir(exist_ok=True)
        # A second #include goes by the plain name.
        prebuilt(folder).with_suffix("").write_text("#include_next <torch/extension.h>\n")
        Path(draft, "main.o").rename(prebuilt(folder))
