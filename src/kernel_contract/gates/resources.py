"""RES: where the result lives, and what the compiled kernels need."""

from kernel_contract.core.observation import Observation
from kernel_contract.core.plan import Plan
from kernel_contract.core.verdict import Status
from kernel_contract.gates.base import Gate

# The same on every NVIDIA target since Volta.
_MAX_THREADS, _MAX_BLOCK_REGISTERS, _MAX_TENSOR_COLUMNS = 1024, 65_536, 512


class Residency(Gate):
    name = "RES-01"
    advice = "Return plain tensors on the input's device, finished on the current stream, without visiting the host."

    def watch(self, seen: Observation) -> str | None:
        faults = {
            "the result is not a plain dense tensor": seen.conduct.subclass,
            "the result is not on the input's device": seen.conduct.wrong_device,
            "the call returns while work on another stream or thread is unfinished": seen.conduct.unfinished,
            "data makes a round trip through the host": seen.conduct.host_round_trip,
        }
        return next((fault for fault, found in faults.items() if found), None)

    def when_clean(self, plan: Plan) -> tuple[Status, str]:
        return ("pass", "") if plan.on_gpu else ("not_checkable", "devices and streams cannot be seen without a GPU")


class Resources(Gate):
    name = "RES-02"
    advice = "Use smaller blocks or fewer stages."

    def not_applicable(self, plan: Plan) -> str | None:
        return "left out of the paper profile" if plan.profile == "paper" else None

    def watch(self, seen: Observation) -> str | None:
        for kernel in seen.conduct.kernels:
            for what, needed, limit in (
                ("bytes of shared memory", kernel.shared_bytes, kernel.shared_limit),
                ("threads", kernel.threads, _MAX_THREADS),
                ("registers", kernel.registers * kernel.threads, _MAX_BLOCK_REGISTERS),
                ("columns of tensor memory", kernel.tensor_columns, _MAX_TENSOR_COLUMNS),
            ):
                if needed > limit:
                    return f"a block needs {needed:,} {what}, and the target has {limit:,}"
        return None
