"""The command that drives a model through the environment."""

import json
import os
import re
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from kernel_contract.agents import driver
from kernel_contract.agents.base import Agent, Outage
from kernel_contract.agents.replay import ReplayAgent
from kernel_contract.agents.stage import Course
from kernel_contract.agents.vllm_engine import VllmAgent
from kernel_contract.cli import options
from kernel_contract.cli.options import Jobs, RayAddress, RayGpus, Wandb, clear_errors, fail, new_verifier
from kernel_contract.cli.progress import Display
from kernel_contract.core import best
from kernel_contract.env.episode import Rules
from kernel_contract.env.prompting import Prompting
from kernel_contract.verifier import machine

Kind = StrEnum("Kind", ["openai", "vllm", "replay"])
Pay = StrEnum("Pay", ["own", "gain"])
_TURNS_BESIDE_CHECKS = 4
_SECRET_NAME = re.compile("key|secret|password|auth|token$", re.I)


@options.with_judging_options
def run(
    agent: Annotated[Kind, typer.Option(help="An OpenAI-compatible endpoint, vLLM's offline engine, or a file.")],
    model: Annotated[str, typer.Option(help="The model's name. For replay, the file, unless --replies gives it.")],
    out: Annotated[Path, typer.Option(help="The run folder. The same command resumes it.")],
    more_tasks: options.MoreTasks = None,
    tasks: options.Tasks = None,
    split: options.Splits = None,
    samples: Annotated[int, typer.Option(min=1, help="Episodes for each task.")] = 1,
    turns: Annotated[
        int | None, typer.Option(min=1, help="Replies in an episode: 1, or with --tools 4 more than the budget.")
    ] = None,
    stop_on_pass: Annotated[bool, typer.Option(help="End at the first pass, or go on for speed.")] = True,
    pay: Annotated[Pay, typer.Option(help="A turn's own reward, or its gain over the best so far.")] = Pay.own,
    tools: Annotated[
        bool, typer.Option("--tools", help="Let the model check, profile and submit through tools.")
    ] = False,
    budget: options.Budget = 20,
    prompt_template: options.PromptTemplate = None,
    system_prompt: options.SystemPrompt = None,
    examples: options.Examples = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="The server's own by default.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="For a reply. The server's own by default.")] = None,
    extra: Annotated[str, typer.Option(help="JSON: more fields of each request, or arguments of vllm.LLM.")] = "{}",
    base_url: Annotated[str | None, typer.Option(help="Such as http://localhost:8000/v1.")] = None,
    api_key_env: Annotated[str, typer.Option(help="The variable that holds the key.")] = "OPENAI_API_KEY",
    concurrency: Annotated[int | None, typer.Option(min=1, help="Requests at once: 8, or 256 for vllm.")] = None,
    retries: Annotated[int, typer.Option(min=0, help="Of a request that fails, with back-off.")] = 8,
    request_timeout: Annotated[float, typer.Option(min=0.001, help="Seconds to wait for a reply.")] = 1800,
    replies: Annotated[Path | None, typer.Option(help="For replay: a file in any layout that score reads.")] = None,
    seed: options.RunSeed = None,
    retry_unscored: Annotated[bool, typer.Option("--retry-unscored", help="Play unscored turns again.")] = False,
    wandb: Wandb = None,
    jobs: Jobs = None,
    ray_address: RayAddress = None,
    ray_gpus: RayGpus = None,
    *,
    judging: dict[str, Any],
) -> None:
    """Drive a model through the environment. Exit 0 once every episode is over, 2 after an outage or bad usage."""
    ids = options.task_ids([*(tasks or ()), *(more_tasks or ())], split)
    if tools and (pay != Pay.own or not stop_on_pass):
        fail("with --tools only the submission pays, and ends the episode; leave out --pay and --no-stop-on-pass")
    rules = Rules(turns or (budget + _TURNS_BESIDE_CHECKS if tools else 1), stop_on_pass, cast(best.Pay, pay.value))
    with clear_errors():
        prompting = Prompting(prompt_template, system_prompt, examples)
    fields = _json_object(extra)
    if agent != Kind.replay and not find_spec(agent.value):
        fail(f"{agent.value} is not installed; it comes with the extra named {agent.value}")
    sampling = {name: x for name, x in (("temperature", temperature), ("max_tokens", max_tokens)) if x is not None}
    generation = {"agent": agent.value, "temperature": temperature, "max_tokens": max_tokens, "extra": _public(fields)}
    judging = options.resumed(out, judging)
    engine = _share_gpus(fields, judging) if agent == Kind.vllm and not ray_address else fields

    def new_agent() -> Agent:
        if agent == Kind.replay:
            return ReplayAgent(replies or Path(model), samples)
        if agent == Kind.vllm:
            return VllmAgent(model, sampling=sampling, engine=engine, concurrency=concurrency or 256)
        from kernel_contract.agents.openai_endpoint import OpenAIAgent

        return OpenAIAgent(
            model,
            base_url=base_url,
            key=os.environ.get(api_key_env, "").strip(),
            sampling=sampling,
            extra=fields,
            concurrency=concurrency or 8,
            retries=retries,
            timeout=request_timeout,
        )

    source = {"command": "run", "turns": rules.max_turns} | generation
    course = Course(model, ids, source, samples, rules, budget if tools else None, prompting, seed, retry_unscored)
    config = judging | generation | course.episodes | {"model": model, "samples": samples, "turns": rules.max_turns}
    try:
        with (
            clear_errors(),
            new_verifier(**judging, jobs=jobs, ray_address=ray_address, ray_gpus=ray_gpus) as verifier,
            Display(wandb, name=out.resolve().name, job_type="run", config=config) as display,
        ):
            ending = driver.run(course, out, new_agent, verifier, display)
    except Outage as cause:
        fail(str(cause))
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command resumes it.", err=True)
        os._exit(130)  # Everything is stored, and Python would wait for the requests in flight.
    read, written = ending.tokens
    typer.echo(f"{display.outcomes.total():,} episodes: {display.summary}. {read:,} tokens read, {written:,} written.")
    if ending.outage:
        fail(f"some episodes are unfinished, and the same command resumes them: {ending.outage}")
    typer.echo(f"Next: kcontract report {out}")


def _json_object(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError as error:
        fail(f"--extra is not valid JSON: {error}")
    return fields if isinstance(fields, dict) else fail("--extra must be a JSON object")


def _public(value: Any) -> Any:
    """For the manifest and W&B, with any credential left out."""
    if not isinstance(value, dict):
        return value
    return {name: _public(item) for name, item in value.items() if not _SECRET_NAME.search(name)}


def _share_gpus(engine: dict[str, Any], judging: dict[str, Any]) -> dict[str, Any]:
    """The engine takes the first GPUs. Judges get the others, or else half of its memory and no timing."""
    if judging["device"] not in ("auto", "cuda") or not (gpus := machine.gpus(judging["device"])):
        return engine
    if spare := gpus[engine.get("tensor_parallel_size", 1) * engine.get("pipeline_parallel_size", 1) :]:
        judging["device"] = f"cuda:{','.join(map(str, spare))}"
        return engine
    typer.echo("vLLM and the judges share a GPU, which would spoil timing, so nothing is timed.", err=True)
    judging["baseline"] = "none"
    return {"gpu_memory_utilization": 0.5} | engine
