"""Copy a run with its rewards worked out again. Nothing is judged."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kernel_contract.core.best import Best, Pay
from kernel_contract.core.own_reward import OwnReward
from kernel_contract.core.reward import Reward
from kernel_contract.runs.folder import CHECKS, MANIFEST, VERDICTS, Damaged, Run, complete_lines, parse
from kernel_contract.runs.journal import replace_file
from kernel_contract.runs.records import Entry, RunError


@contextmanager
def _undone_on_failure(out: Path) -> Iterator[None]:
    """`out` is empty or absent."""
    made = [folder for folder in (out, *out.parents) if not folder.exists()]
    try:
        yield
    except BaseException:
        for path in out.iterdir() if out.is_dir() else ():
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
        with suppress(OSError):
            for folder in made:
                folder.rmdir()
        raise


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
        for number, _, line in complete_lines(run.path / name):
            try:
                entry = parse(Entry, line, f"line {number} of {run.path / name}")
            except Damaged:
                yield line
                continue
            # From the raw line, which may hold fields of a newer release.
            fields = json.loads(line) | changes | {"reward": reward(entry.model_copy(update=changes))}
            if entry.best_reward is not None:
                best = bests[entry.model, entry.episode]
                paid = best.take(entry.model_copy(update={"reward": fields["reward"]}), pay)
                fields |= {"paid": paid, "best_reward": best.reward}
            yield json.dumps(fields).encode() + b"\n"

    names = [name for name in (CHECKS, VERDICTS) if (run.path / name).exists()]
    with _undone_on_failure(out):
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
