"""What `gymnasium.make_vec` builds by default."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from kernel_contract.env.contract_env import KernelContractEnv


def make_vector_env(num_envs: int, *, asynchronous: bool = False, **options: Any) -> VectorEnv[Any, Any, Any]:
    """Resets in the step that ends an episode. Gymnasium's default would throw the next reply away unjudged."""
    makers: list[Callable[[], KernelContractEnv]] = [partial(KernelContractEnv, **options)] * num_envs
    if options.get("curriculum"):
        if asynchronous:
            raise ValueError(
                "asynchronous members are processes, which cannot share a curriculum; "
                "leave asynchronous out, or step environments that share one Curriculum from threads"
            )
        first = KernelContractEnv(**options)
        options.update(tasks=None, split=None, level=None, family=None, curriculum=first.curriculum)
        makers = [lambda: first, *[partial(KernelContractEnv, **options)] * (num_envs - 1)]
    kind = AsyncVectorEnv if asynchronous else SyncVectorEnv
    return kind(makers, autoreset_mode=AutoresetMode.SAME_STEP)
