"""Tile sizes and launch options, chosen on Hopper. They follow from the sizes and dtype, so nothing autotunes.

In one kernel, all operands that tensor cores read from shared memory must have rows of 128 bytes or more, or all of
64. The ptxas in Triton 3.6 miscompiles a mixture. It also mixes up shifts that LLVM moves out of a row's stride, so
`input_tile` hides the stride behind a maximum. scripts/gold/resources.py checks for both.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from triton.language.target_info import cuda_capability_geq

from kernel_contract.gdn_ref.geometry import Geometry

_SLOTS_TO_FILL_A_GPU = 128
# The copy engine saves a scan up to a fifth of its time. In a smaller call, its descriptors cost the host more.
_SLOTS_FOR_DESCRIPTORS = 1024
_HOPPER_SHARED_BYTES = 227 << 10
_NEWEST_GLUON = 3, 9  # Its interface changes from release to release of Triton. Later ones get the twins.


class Config(NamedTuple):
    edge_keys: int  # Channels at a time, in the kernel of that name.
    pair_keys: int
    gradient_values: int
    gradient_keys: int
    stages: int  # Of prefetching, in the scans and the key gradients.
    output_stages: int  # In the scan that gives the output, which reads the most tiles.
    gluon: bool = False  # Whether the kernels in hopper/ stand in for their twins.
    scalar: bool = False  # Whether the kernels of scalar_scans.py and scalar_gradients.py serve.
    descriptors: bool = False
    dtype: torch.dtype = torch.bfloat16  # Of the work tensors.

    @property
    def inverse_dtype(self) -> torch.dtype:
        return torch.float16 if self.dtype == torch.bfloat16 else self.dtype


_CHANNEL_DECAY = Config(32, 64, 64, 32, stages=3, output_stages=2)
_SCALAR_DECAY = Config(128, 128, 128, 64, stages=3, output_stages=3, scalar=True)
_LEAN = Config(32, 32, 32, 32, stages=1, output_stages=1)


def _work_dtype(q: torch.Tensor, geometry: Geometry, *, erases: bool, decay_width: int) -> torch.dtype:
    needs_fp32 = (
        q.dtype != torch.bfloat16  # Decayed values would underflow fp16.
        # Short keys are far from orthogonal, so T is far from I, and it would magnify bf16's roundings.
        or (erases and geometry.key_size < 64)
        # A scalar decay's gradient varies slowly. In a small call all of it can be near 0, while its error is not.
        or (decay_width == 1 and geometry.slots < _SLOTS_TO_FILL_A_GPU)
    )
    return torch.float32 if needs_fp32 else torch.bfloat16


@cache
def _has_room(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    properties: Any = torch.cuda.get_device_properties(device)
    return bool(properties.shared_memory_per_block_optin >= _HOPPER_SHARED_BYTES)


@cache
def multiprocessors(device: torch.device) -> int:
    """An interpreter gets a few, so that it too gives each program several slots."""
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 3


@cache
def runs_gluon(device: torch.device) -> bool:
    """Triton is asked about the current device, which this one is."""
    known = tuple(map(int, triton.__version__.split(".")[:2])) <= _NEWEST_GLUON
    return known and not triton.knobs.runtime.interpret and cuda_capability_geq(9) and not cuda_capability_geq(10)


def choose(q: torch.Tensor, geometry: Geometry, *, erases: bool, decay_width: int) -> Config:
    dtype = _work_dtype(q, geometry, erases=erases, decay_width=decay_width)
    if dtype == torch.float32 or not _has_room(q.device):
        return _LEAN._replace(dtype=dtype)
    config = _CHANNEL_DECAY if decay_width > 1 else _SCALAR_DECAY
    if geometry.key_size > 128:  # Its tiles are twice as large, and the scalar scans' do not fit in tensor memory.
        config = (_CHANNEL_DECAY if cuda_capability_geq(10) else config)._replace(stages=1, output_stages=1)
    if runs_gluon(q.device) and (decay_width > 1 or (erases and geometry.key_size <= 128)):
        config = config._replace(gluon=True, gradient_keys=64)
    return config._replace(descriptors=True) if geometry.slots >= _SLOTS_FOR_DESCRIPTORS else config
