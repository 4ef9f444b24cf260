"""What the commands share."""

from typing import Annotated, Any, NoReturn

import typer
from pydantic import ValidationError

from kernel_contract.core.reward import Reward
from kernel_contract.pool.verifier import Verifier

Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def fail(message: str) -> NoReturn:
    typer.echo(f"kcontract: {message}", err=True)
    raise typer.Exit(2)


def new_verifier(reward: str = "{}", **options: Any) -> Verifier:
    try:
        return Verifier(reward=Reward.model_validate_json(reward), **options)
    except ValidationError as error:
        first = error.errors()[0]
        fail(f"invalid {'.'.join(map(str, first['loc'])) or 'reward'}: {first['msg']}")
