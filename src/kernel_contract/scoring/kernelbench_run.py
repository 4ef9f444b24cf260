"""A KernelBench run folder. A failed generation leaves no file, so the samples that it owes are worked out first."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from kernel_contract.runs.records import RunError
from kernel_contract.scoring.sample import Sample

_KERNEL = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)_kernel\.py")


def _config(folder: Path) -> dict[str, Any]:
    for path in (folder / "generation_config.yaml", folder / "config.yaml"):
        if path.is_file():
            try:
                # Everything as text: these files hold Python tags, which must not be built.
                config = yaml.load(path.read_bytes(), yaml.BaseLoader)
            except yaml.YAMLError as error:
                raise RunError(f"{path} is not valid YAML: {error}") from None
            return config if isinstance(config, dict) else {}
    return {}


def _numbers(value: Any) -> list[int]:
    return list(map(int, re.findall(r"\d+", str(value))))


def _evaluated(folder: Path) -> set[tuple[int, int]]:
    """Problems and samples, from any of the three forms of eval_results.json."""
    if not (path := folder / "eval_results.json").is_file():
        return set()
    try:
        results = json.loads(path.read_bytes())
        return {
            (numbers[0], int(record.get("sample_id", numbers[1] if numbers[1:] else 0)))
            for key, value in results.items()
            if 1 <= len(numbers := _numbers(key)) <= 2
            for record in (value if isinstance(value, list) else [value])
        }
    except (ValueError, TypeError, AttributeError) as error:
        raise RunError(f"{path} cannot be read: {error}") from None


def _problems(tasks: Path, level: int) -> dict[int, str]:
    """Paths below `tasks`, which may be a checkout, the folder of levels, or one level."""
    folders = [tasks / "KernelBench" / f"level{level}", tasks / f"level{level}"]
    if not re.fullmatch(r"level\d+", name := tasks.resolve().name) or name == f"level{level}":
        folders.append(tasks)
    for folder in folders:
        files = {int(found[1]): path for path in folder.glob("*.py") if (found := re.match(r"(\d+)_", path.name))}
        if files:
            return {number: str(path.relative_to(tasks)) for number, path in files.items()}
    raise RunError(f"{tasks} has no problems of level {level}, such as level{level}/1_Name.py")


def read_samples(folder: Path, tasks: Path | None, model: str) -> Iterator[Sample]:
    matches = filter(None, (_KERNEL.fullmatch(path.name) for path in folder.iterdir()))
    files = {(int(found[1]), int(found[2]), int(found[3])): folder / found[0] for found in matches}
    config = _config(folder)
    levels = sorted({level for level, _, _ in files} or _numbers(config.get("level")))
    if not levels:
        raise RunError(f"{folder} is not a KernelBench run: it has no level_L_problem_P_sample_S_kernel.py")
    if tasks is None:
        raise RunError(f"{folder} is a KernelBench run; give its problems with --tasks path/to/KernelBench")
    model = model or str(config.get("model_name") or folder.resolve().name)
    evaluated = _evaluated(folder) if len(levels) == 1 else set()
    for level in levels:
        problems = _problems(tasks, level)
        seen = {(problem, sample) for of, problem, sample in files if of == level} | evaluated
        owed = set(_numbers(config.get("problem_ids"))) or set(problems)
        if len(subset := _numbers(config.get("subset"))) == 2:
            owed = {problem for problem in owed if subset[0] <= problem <= subset[1]}
        count = max([1, *(sample + 1 for _, sample in seen), *_numbers(config.get("num_samples"))])
        for problem in sorted(owed | {problem for problem, _ in seen}):
            for number in range(count):
                name = f"level_{level}_problem_{problem}_sample_{number}"
                path = files.get((level, problem, number))
                yield _sample(Sample(f"{folder.name}/{name}_kernel.py", name, model, problems.get(problem, "")), path)


def _sample(sample: Sample, path: Path | None) -> Sample:
    if not sample.task:
        return replace(sample, kind="bad_row", fault="its problem is not among --tasks")
    if path is None:
        return replace(sample, kind="missing", fault="the run has no file for this sample, so its generation failed")
    try:
        return replace(sample, completion=path.read_text("utf-8-sig", "replace"))
    except OSError as error:
        return replace(sample, kind="bad_row", fault=f"the file cannot be read: {error.strerror}")
