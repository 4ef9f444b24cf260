"""The five tools, for MCP clients and for models that call functions. A policy reads their docstrings."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath

from kernel_contract.agents.base import ToolCall, Tools
from kernel_contract.core.errors import Unscorable, shorten
from kernel_contract.env.attempt import Attempt, Misuse


@dataclass(frozen=True)
class Offer:
    attempt: Attempt
    family: str
    prompt: Callable[[], str]

    @property
    def state(self) -> str:
        return "submitted" if self.attempt.over else f"{self.attempt.calls_left} checks left"


class Toolbox:
    def __init__(self, offers: dict[str, Offer]) -> None:
        self._offers = offers
        self.tools: list[Callable[..., str]] = [
            self.list_tasks,
            self.get_task,
            self.check_kernel,
            self.profile_kernel,
            self.submit_kernel,
        ]

    def list_tasks(self) -> str:
        """List the tasks, each with its family and the checks that are left."""
        return "\n".join(f"{name}: {offer.family}, {offer.state}" for name, offer in self._offers.items())

    def get_task(self, task: str) -> str:
        """Get a task's PyTorch model, and the contract that a kernel for it must keep."""
        offer = self._find(task)
        try:
            return f"{offer.prompt()}\n\n{offer.attempt.instructions}"
        except Unscorable as cause:
            raise Misuse(f"this task cannot be judged: {cause}") from None

    def check_kernel(self, task: str, code: str) -> str:
        """Judge `code`, Python source that defines ModelNew, against the task's contract. It uses one check."""
        return self._find(task).attempt.check(code, profiled=False)

    def profile_kernel(self, task: str, code: str) -> str:
        """As check_kernel, and also give each kernel's time, registers, spills and occupancy. It uses one check."""
        return self._find(task).attempt.check(code, profiled=True)

    def submit_kernel(self, task: str, code: str) -> str:
        """Hand in `code` as the task's one final answer. It is judged on inputs that no check has used."""
        return self._find(task).attempt.submit(code)

    def _find(self, task: str) -> Offer:
        named = [task] if task in self._offers else [name for name in self._offers if PurePath(name).stem == task]
        if len(named) != 1:
            raise Misuse(f"no one task is named {shorten(task, 100)}; list_tasks gives the names")
        return self._offers[named[0]]

    @property
    def schemas(self) -> Tools:
        def described(tool: Callable[..., str]) -> dict[str, object]:
            names = list(inspect.signature(tool).parameters)
            parameters = {
                "type": "object",
                "properties": {name: {"type": "string"} for name in names},
                "required": names,
            }
            return {"name": tool.__name__, "description": tool.__doc__, "parameters": parameters}

        return [{"type": "function", "function": described(tool)} for tool in self.tools]

    def answer(self, call: ToolCall) -> str:
        """A wrong call is told its fault."""
        try:
            tool, arguments = self._parsed(call)
            return tool(**arguments)
        except Misuse as fault:
            return f"The call is refused: {fault}."

    def _parsed(self, call: ToolCall) -> tuple[Callable[..., str], dict[str, str]]:
        if not (tool := next((tool for tool in self.tools if tool.__name__ == call.name), None)):
            raise Misuse(f"the tools are {', '.join(tool.__name__ for tool in self.tools)}")
        try:
            given = json.loads(call.arguments or "{}")
        except (ValueError, RecursionError):
            raise Misuse("its arguments are not JSON") from None
        names = inspect.signature(tool).parameters
        if lacking := [name for name in names if not (isinstance(given, dict) and isinstance(given.get(name), str))]:
            raise Misuse(f"it needs {' and '.join(lacking)}, as text")
        return tool, {name: given[name] for name in names}
