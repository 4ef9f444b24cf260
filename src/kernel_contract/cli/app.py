"""Commands and their options."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from kernel_contract.cli import demonstration, tasks
from kernel_contract.cli.display import new_console, show
from kernel_contract.cli.options import AsJson, Device, fail, new_verifier
from kernel_contract.core.candidate import MAX_REPLY_BYTES
from kernel_contract.core.errors import Unscorable
from kernel_contract.sandbox.confine import LAYERS, missing_essentials

app = typer.Typer(
    help="Judge GPU kernels against a twelve-gate contract.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Profile = StrEnum("Profile", ["contract", "paper"])
Baseline = StrEnum("Baseline", ["eager", "compile", "none"])


@app.command()
def verify(
    task: Annotated[str, typer.Argument(help="A built-in id, or a KernelBench-style problem file.")],
    candidate: Annotated[Path, typer.Argument(help="A Python file, or a model's raw reply.")],
    device: Device = "auto",
    profile: Annotated[Profile, typer.Option(help="paper is for comparing with published audits.")] = Profile.contract,
    timeout: Annotated[float, typer.Option(help="Seconds allowed for loading, and for each call.")] = 120.0,
    baseline: Annotated[Baseline, typer.Option(help="What a passing kernel is timed against.")] = Baseline.eager,
    tf32: Annotated[bool, typer.Option(help="Allow TF32 products in fp32 tasks.")] = True,
    memory_limit_gb: Annotated[float, typer.Option(help="Host memory that the candidate may use.")] = 8.0,
    require_confinement: Annotated[
        bool, typer.Option("--require-confinement", help="Refuse to run without Landlock and seccomp.")
    ] = False,
    reward: Annotated[str, typer.Option(help='Reward weights as JSON, such as {"wrong": 0}.')] = "{}",
    seed: Annotated[int | None, typer.Option(help="Fix the inputs. Random by default.")] = None,
    as_json: AsJson = False,
) -> None:
    """Judge one candidate. Exit 0 for a pass, 1 for any other scored outcome, 2 if unscored."""
    try:
        with candidate.open(encoding="utf-8-sig", errors="replace") as file:
            reply = file.read(MAX_REPLY_BYTES + 1)
    except OSError as error:
        fail(f"the candidate {candidate} cannot be read: {error.strerror}")
    with new_verifier(
        reward,
        device=device,
        profile=profile.value,
        timeout=timeout,
        baseline=baseline.value,
        tf32=tf32,
        memory_limit_gb=memory_limit_gb,
        require_confinement=require_confinement,
    ) as verifier:
        verdict = verifier.verify(task, reply, seed=seed)
    if as_json:
        typer.echo(verdict.to_json())
    else:
        show(verdict, new_console())
    raise typer.Exit({"pass": 0, "unscored": 2}.get(verdict.outcome, 1))


@app.command()
def doctor(device: Device = "auto", as_json: AsJson = False) -> None:
    """Show the device, versions, confinement reached and interpreter self-test. Exit 0 if candidates can be judged."""
    try:
        with new_verifier(device=device) as verifier:
            report = verifier._doctor()
        if report["device"] != "cpu":
            with new_verifier(device="cpu") as verifier:
                report["interpreter"] = verifier._doctor()["interpreter"]
    except Unscorable as cause:
        fail(str(cause))
    if as_json:
        typer.echo(json.dumps(report))
    else:
        missing = [layer for layer in LAYERS if layer not in report["confinement"]]
        typer.echo(f"device:       {report['device']}, {report['hardware']}")
        typer.echo(f"versions:     {', '.join(f'{name} {number}' for name, number in report['versions'].items())}")
        typer.echo(f"confinement:  {', '.join(report['confinement']) or 'none'}")
        if missing:
            danger = (
                " (candidates may reach your files or the network)" if missing_essentials(report["confinement"]) else ""
            )
            typer.echo(f"missing:      {', '.join(missing)}{danger}")
        typer.echo(f"interpreter:  self-test {report['interpreter']}")
    raise typer.Exit(int(report["device"] == "cpu" and report["interpreter"] != "ok"))


app.command()(tasks.tasks)
app.command()(tasks.check_task)


@app.command()
def demo(device: Device = "auto") -> None:
    """Run a right kernel, and a subtly wrong one that allclose accepts, through the environment."""
    new_verifier(device=device)
    raise typer.Exit(0 if demonstration.run(device) else 1)
