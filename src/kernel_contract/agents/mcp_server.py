"""The tools over MCP, on standard input and output."""

from collections.abc import Callable
from functools import wraps
from itertools import count, takewhile

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

import kernel_contract
from kernel_contract.agents.stage import Assignment, Seat, Stage
from kernel_contract.agents.toolbox import Offer, Toolbox
from kernel_contract.core.errors import BadOption
from kernel_contract.env.attempt import Attempt, Misuse
from kernel_contract.env.prompting import as_text

_INSTRUCTIONS = (
    "Write GPU kernels. For each task of list_tasks: get_task, check and profile your code, then submit_kernel."
)


def _offer(stage: Stage, task: Assignment) -> Offer:
    """With the checks and the submission that the folder holds, so that a restart gives no new budget."""
    assert stage.course.budget
    attempt = Attempt(stage.verifier, task.path, stage.seed, stage.course.budget, seat := Seat(stage, task, 0))

    def stored(call: str) -> list[str]:
        return [entry.completion for entry in takewhile(bool, (seat.recall(call, n) for n in count(1))) if entry]

    for code in stored("check"):
        attempt.check(code, profiled=False)
    for code in stored("submission"):
        attempt.submit(code)
    return Offer(attempt, task.family, lambda: as_text(stage.prompt(task)))


def _telling_faults(tool: Callable[..., str]) -> Callable[..., str]:
    @wraps(tool)
    def call(**arguments: str) -> str:
        try:
            return tool(**arguments)
        except (Misuse, BadOption) as fault:
            raise ToolError(str(fault)) from None

    return call


def serve(stage: Stage) -> None:
    """Until the client goes."""
    server = MCPServer(
        "kernel-contract", instructions=_INSTRUCTIONS, version=kernel_contract.__version__, log_level="WARNING"
    )
    for tool in Toolbox({task.name: _offer(stage, task) for task in stage.tasks}).tools:
        server.add_tool(_telling_faults(tool), structured_output=False)
    server.run("stdio")
