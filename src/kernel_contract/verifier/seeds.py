"""One seed for a group of rollouts, whose members come one by one, from several processes, and name no group."""

import fcntl
import os
import secrets
import time

from kernel_contract.core.cache_folder import cache_folder, keep_newest
from kernel_contract.core.candidate import digest_of

# A task's seed changes in a pause, once it has had this many uses. With no pause it changes after the most.
_LEAST_USES, _MOST_USES, _PAUSE_SECONDS = 64, 4096, 120.0
_MOST_TASKS = 16384
_SECRET = secrets.token_hex()


def group_seed(source: str) -> int:
    """The same for all of this user's processes on the machine. Without a cache folder, only within this one."""
    path = cache_folder() / "seeds" / digest_of(source)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with path.open("a+b", buffering=0) as file:  # Eight bytes of seed, and one for each use.
            fcntl.flock(file, fcntl.LOCK_EX)
            status = os.fstat(file.fileno())
            uses, paused = status.st_size - 8, time.time() - status.st_mtime > _PAUSE_SECONDS
            if uses < 0 or uses >= (_LEAST_USES if paused else _MOST_USES):
                file.truncate(0)
                file.write(secrets.token_bytes(8))
            file.write(b".")
            if uses < 0 and path.name.startswith("00"):  # Once in 256 new tasks.
                keep_newest(path.parent, _MOST_TASKS)
            return int.from_bytes(os.pread(file.fileno(), 8, 0)) >> 11
    except OSError:
        return int(digest_of(_SECRET + source), 16) >> 11
