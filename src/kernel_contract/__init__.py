"""A twelve-gate verifier for GPU kernels, behind a Gymnasium environment."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from kernel_contract.core.own_gate import Gate
    from kernel_contract.core.reward import Reward
    from kernel_contract.core.verdict import Verdict
    from kernel_contract.env.contract_env import KernelContractEnv
    from kernel_contract.env.curriculum import Curriculum
    from kernel_contract.env.wandb_wrapper import LogToWandb
    from kernel_contract.functions.public import assert_contract, check_function, counterexample_tensors
    from kernel_contract.reporting.frame import read_frame
    from kernel_contract.runs.folder import read_run
    from kernel_contract.serving.client import RemoteVerifier
    from kernel_contract.tasks.catalog import list_tasks, sample_tasks
    from kernel_contract.tracking.wandb_log import WandbLog
    from kernel_contract.verifier.public import Verifier

__version__ = "0.1.0"
__all__ = [
    "Curriculum",
    "Gate",
    "KernelContractEnv",
    "LogToWandb",
    "RemoteVerifier",
    "Reward",
    "Verdict",
    "Verifier",
    "WandbLog",
    "assert_contract",
    "check_function",
    "counterexample_tensors",
    "list_tasks",
    "read_frame",
    "read_run",
    "sample_tasks",
]

# Resolved on first use: runners import this package too, and must not carry the judge's code in memory.
_HOMES = {
    "Curriculum": "env.curriculum",
    "Gate": "core.own_gate",
    "KernelContractEnv": "env.contract_env",
    "LogToWandb": "env.wandb_wrapper",
    "RemoteVerifier": "serving.client",
    "Reward": "core.reward",
    "Verdict": "core.verdict",
    "Verifier": "verifier.public",
    "WandbLog": "tracking.wandb_log",
    "assert_contract": "functions.public",
    "check_function": "functions.public",
    "counterexample_tensors": "functions.public",
    "list_tasks": "tasks.catalog",
    "read_frame": "reporting.frame",
    "read_run": "runs.folder",
    "sample_tasks": "tasks.catalog",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


gymnasium.register(
    "KernelContract-v0",
    entry_point="kernel_contract.env.contract_env:KernelContractEnv",
    vector_entry_point="kernel_contract.env.vector:make_vector_env",
    nondeterministic=True,  # Timings differ from run to run.
)
