"""A task's dealings with libraries: what a candidate may leave to one, and the strongest call that one offers.

Stored runs know a task by its source, so for a built-in task both are kept out of its file.
"""

from functools import cache

from kernel_contract.core.candidate import digest_of
from kernel_contract.tasks import library_calls
from kernel_contract.tasks.catalog import built_in, read_task
from kernel_contract.tasks.problem import Problem

ENTRY = "Library"
# Their products are the point, so a library that does those leaves the task undone.
_FUSED_FAMILIES = ("attention", "convolution", "gated_recurrence")


@cache
def _built_in_ids() -> dict[str, str]:
    return {digest_of(read_task(path)[1]): name for name, path in built_in().items()}


def allowed_ops(problem: Problem) -> tuple[str, ...] | None:
    if problem.digest in _built_in_ids() and problem.contract.family in _FUSED_FAMILIES:
        return ()
    return problem.contract.allowed_ops


def with_library_call(problem: Problem) -> str | None:
    """The problem's source with a class named `ENTRY`, which is built and called as `Model` is."""
    if named := problem.contract.baseline:
        return "{}\nfrom {} import {} as {}".format(problem.source, *named.split(":"), ENTRY)
    if hasattr(problem.module(()), ENTRY):
        return problem.source
    if hasattr(library_calls, name := _built_in_ids().get(problem.digest, "")):
        return f"{problem.source}\nclass {ENTRY}(Model):\n    from {library_calls.__name__} import {name} as forward"
    return None
