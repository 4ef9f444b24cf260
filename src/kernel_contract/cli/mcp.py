"""The command that serves the tools to a coding agent."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from kernel_contract.agents.stage import Course, open_stage
from kernel_contract.cli import options
from kernel_contract.cli.options import clear_errors, fail, new_verifier
from kernel_contract.env.prompting import Prompting


@options.with_judging_options
def mcp(
    out: Annotated[Path, typer.Option(help="The run folder. It holds the seeds, so keep it from the agent.")],
    more_tasks: options.MoreTasks = None,
    tasks: options.Tasks = None,
    split: options.Splits = None,
    model: Annotated[str, typer.Option(help="The agent's name on a leaderboard.")] = "mcp",
    budget: options.Budget = 20,
    prompt_template: options.PromptTemplate = None,
    system_prompt: options.SystemPrompt = None,
    examples: options.Examples = None,
    seed: options.RunSeed = None,
    jobs: Annotated[int, typer.Option(min=1, help="Judges at once.")] = 1,
    *,
    judging: dict[str, Any],
) -> None:
    """Serve tools for listing, checking, profiling and submitting over MCP, on standard input and output."""
    if not find_spec("mcp"):
        fail("mcp is not installed; it comes with the extra named mcp")
    from kernel_contract.agents import mcp_server

    ids = options.task_ids([*(tasks or ()), *(more_tasks or ())], split)
    with clear_errors(), new_verifier(**options.resumed(out, judging), jobs=jobs) as verifier:
        prompting = Prompting(prompt_template, system_prompt, examples)
        course = Course(model, ids, {"command": "mcp"}, budget=budget, prompting=prompting, seed=seed)
        with open_stage(course, out, verifier) as stage:
            mcp_server.serve(stage)
