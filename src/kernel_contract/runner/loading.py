"""The candidate's source as a module. It lies in a file, since triton.jit reads its source from there."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

MODULE = "candidate"


def source_file(scratch: Path) -> Path:
    return scratch / f"{MODULE}.py"


def import_candidate(scratch: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(MODULE, source_file(scratch))
    assert spec and spec.loader
    sys.modules[MODULE] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
