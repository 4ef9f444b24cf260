"""Two softmax kernels go through the environment. The usual allclose test accepts both."""

from pathlib import Path

from kernel_contract.cli.display import new_console
from kernel_contract.env.contract_env import KernelContractEnv
from kernel_contract.reporting.terminal import show

_FOLDER = Path(__file__).parents[1] / "demo"


def run(device: str) -> bool:
    """True if the verifier told the two apart."""
    right = (_FOLDER / "right.py").read_text()
    attempts = {
        "Turn 1: a softmax that does not subtract the row's maximum": right.replace("x - tl.max(x)", "x"),
        "Turn 2: the repaired kernel": right,
    }
    console, outcomes = new_console(), []
    with KernelContractEnv([_FOLDER / "problem.py"], device=device, max_turns=2) as env:
        env.reset(seed=0)
        for title, source in attempts.items():
            console.rule(title)
            feedback, _, terminated, truncated, info = env.step(f"Here is my kernel:\n```python\n{source}```")
            show(info["verdict"], console)
            console.print(f"\nThe model is told:\n{feedback}\n", style="italic")
            outcomes.append(info["outcome"])
            if terminated or truncated:
                break
    return outcomes == ["violation", "pass"]
