"""Copy a run with its rewards worked out again. Nothing is judged."""

import json
import shutil
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

from kernel_contract.core.best import Best, Pay
from kernel_contract.core.own_reward import OwnReward
from kernel_contract.core.reward import Reward
from kernel_contract.runs.folder import CHECKS, MANIFEST, VERDICTS, Run, read_records
from kernel_contract.runs.journal import replace_file
from kernel_contract.runs.records import Entry, RunError


def reweight(run: Run, reward: Reward | OwnReward, out: Path, version: int | None = None) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise RunError(f"{out} is not an empty folder")
    if out.resolve().is_relative_to(run.path.resolve()):
        raise RunError(f"{out} is inside the run that it would copy")
    if version == 2 and any(e.own_share is None and e.outcome in ("wrong", "violation", "pass") for e in run):
        raise RunError(
            f"{run.path} has verdicts with no own share, which reward version 2 needs. "
            "Score its samples again, or reweight the other runs with --reward-version 1"
        )
    changes = {"reward_version": version} if version else {}
    pay: Pay = manifest.episodes.get("pay", "own") if (manifest := run.manifest) else "own"

    def lines(name: str) -> Iterator[bytes]:
        bests = defaultdict[tuple[str, str | None], Best](Best)
        for _, line, entry in read_records(Entry, run.path / name):
            # From the raw line, which may hold fields of a newer release.
            fields = json.loads(line) | changes | {"reward": reward(entry.model_copy(update=changes))}
            if entry.best_reward is not None:
                best = bests[entry.model, entry.episode]
                paid = best.take(entry.model_copy(update={"reward": fields["reward"]}), pay)
                fields |= {"paid": paid, "best_reward": best.reward}
            yield json.dumps(fields).encode() + b"\n"

    names = [name for name in (CHECKS, VERDICTS) if (run.path / name).exists()]
    for name in names * isinstance(reward, OwnReward):  # It may raise, and then nothing is to be written.
        deque(lines(name), 0)
    skipped = shutil.ignore_patterns(*names, MANIFEST, "*.html", ".*")
    shutil.copytree(run.path, out, ignore=skipped, dirs_exist_ok=True)
    if manifest:
        custom = {name: value for name, value in manifest.custom.items() if name != "reward"}
        own = {"reward": reward, "custom": custom}
        if isinstance(reward, OwnReward):
            own = {"reward": Reward(), "custom": custom | {"reward": reward.digest}}
        replace_file(
            out / MANIFEST, [manifest.model_copy(update=changes | own).model_dump_json(by_alias=True).encode()]
        )
    for name in names:
        replace_file(out / name, lines(name))
