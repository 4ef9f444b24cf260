"""Where judges keep what lasts from run to run."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_FORMAT = "v1"


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or f"{os.environ.get('HOME', os.devnull)}/.cache", "kernel-contract")
    return Path(os.environ.get("KCONTRACT_CACHE") or usual).absolute() / _FORMAT


def keep_newest(folder: Path, most: int) -> None:
    """Remove what was changed longest ago. Other processes may be doing the same."""
    with suppress(OSError):
        if len(entries := list(folder.iterdir())) > most:
            for entry in sorted(entries, key=lambda each: each.stat().st_mtime)[:-most]:
                shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink(missing_ok=True)
