"""The machine's GPUs as NVML sees them: all of them, whatever CUDA_VISIBLE_DEVICES says, and without a CUDA context."""

from dataclasses import dataclass

import pynvml


@dataclass(frozen=True)
class Card:
    uuid: str
    nbytes: int


def cards() -> list[Card]:
    """Empty where NVML does not answer."""
    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return [
                Card(pynvml.nvmlDeviceGetUUID(each).removeprefix("GPU-"), pynvml.nvmlDeviceGetMemoryInfo(each).total)
                for each in handles
            ]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []
