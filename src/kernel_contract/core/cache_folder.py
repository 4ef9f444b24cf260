"""Where judges keep what lasts from run to run."""

import os
from pathlib import Path

_FORMAT = "v1"


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or f"{os.environ.get('HOME', os.devnull)}/.cache", "kernel-contract")
    return Path(os.environ.get("KCONTRACT_CACHE") or usual).absolute() / _FORMAT
