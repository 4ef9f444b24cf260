"""The candidate's source as a module. It lies in a file, since triton.jit reads its source from there."""

import importlib.util
import os
import sys
from pathlib import Path
from types import FrameType, ModuleType

from kernel_contract.core.solution import FOLDER
from kernel_contract.runner import inductor_output

MODULE = "candidate"
_folders: list[str] = []  # Of its further files, once it is imported.


def source_file(scratch: Path) -> Path:
    return scratch / f"{MODULE}.py"


def store(scratch: Path, source: str, files: tuple[tuple[str, bytes], ...]) -> None:
    source_file(scratch).write_text(source, encoding="utf-8")
    for name, content in files:
        if not (path := scratch / FOLDER / name).exists():  # A new runner must find nothing to rebuild.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def use_compile_cache(folder: str) -> None:
    """A baseline's, which its rehearsal fills and its runner reads."""
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=str(Path(folder, "triton")))


def import_candidate(scratch: Path) -> ModuleType:
    if (scratch / FOLDER).is_dir():
        _folders.append(f"{scratch / FOLDER}/")
        sys.path.insert(0, str(scratch / FOLDER))
    inductor_output.provide_for(source_file(scratch).read_text(encoding="utf-8"))
    spec = importlib.util.spec_from_file_location(MODULE, source_file(scratch))
    assert spec and spec.loader
    sys.modules[MODULE] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def is_candidates(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == MODULE or frame.f_code.co_filename.startswith(tuple(_folders))


def place(frame: FrameType, line: int) -> str | None:
    """Where this is in what the candidate's author wrote. Beside further files, its module is not that."""
    if not is_candidates(frame):
        return None
    if not _folders:
        return f"line {line}"
    path = frame.f_code.co_filename
    return f"line {line} of {path.removeprefix(_folders[0])}" if path.startswith(_folders[0]) else None
