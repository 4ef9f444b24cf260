"""What `gymnasium.make_vec` builds by default."""

from functools import partial
from typing import Any

from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from kernel_contract.env.contract_env import KernelContractEnv


def make_vector_env(num_envs: int, *, asynchronous: bool = False, **options: Any) -> VectorEnv[Any, Any, Any]:
    """Resets in the step that ends an episode. Gymnasium's default would throw the next reply away unjudged."""
    kind = AsyncVectorEnv if asynchronous else SyncVectorEnv
    return kind([partial(KernelContractEnv, **options)] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
