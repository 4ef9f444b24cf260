"""Allocate what each kernel writes, and launch it. Tiles are fixed by the sizes and dtype, so nothing autotunes."""

from typing import Any, NamedTuple

import torch
import triton

from kernel_contract.gdn_ref.geometry import STEPS, Geometry
from kernel_contract.gdn_ref.gradients import key_gradient_kernel, value_gradient_kernel
from kernel_contract.gdn_ref.scans import forward_scan_kernel, reverse_scan_kernel
from kernel_contract.gdn_ref.unit_length import inverse_norm_kernel, unit_gradient_kernel
from kernel_contract.gdn_ref.within_chunks import decay_kernel, pair_kernel

Tensor = torch.Tensor
# With fewer programs than this, a scan takes narrower strips of the state, to use more of the GPU.
_ENOUGH_PROGRAMS = 96


class Operands(NamedTuple):
    """Contiguous inputs. Where one scalar gate both erases and writes, it is `b` and `w` alike."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    b: Tensor | None
    w: Tensor | None
    initial_state: Tensor | None
    q_norms: Tensor | None
    k_norms: Tensor | None


def _width(gate: Tensor | None) -> int:
    return 0 if gate is None else 1 if gate.dim() == 3 else gate.shape[-1]


def inverse_norms(x: Tensor) -> Tensor:
    norms, size = x.new_empty(x.shape[:-1], dtype=torch.float32), x.shape[-1]
    inverse_norm_kernel[(triton.cdiv(norms.numel(), STEPS),)](
        x, norms, norms.numel(), size, triton.next_power_of_2(size)
    )
    return norms


class Launcher:
    def __init__(self, x: Operands, geometry: Geometry, scale: float) -> None:
        self._x, self._geometry, self._scale = x, geometry, scale
        self._erases = x.b is not None
        # Work tensors are bf16 or fp32. Decayed values would underflow fp16. Short keys are far from orthogonal, so
        # T is far from I, and it would magnify bf16's roundings.
        wide = x.q.dtype != torch.bfloat16 or (self._erases and geometry.key_size < 64)
        self._dtype = torch.float32 if wide else x.q.dtype
        self._keys, self._values = geometry.padded_keys, geometry.padded_values
        block = 32 if wide else 64
        self._key_block, self._value_block = min(self._keys, block), min(self._values, block)
        self._key_blocks = self._keys // self._key_block
        self._key_side = x.q, x.k, x.g, x.b, x.q_norms, x.k_norms, geometry.chunk_table
        self._key_sizes = geometry.key_size, _width(x.g), _width(x.b), self._key_block
        self._counts = geometry.length, geometry.heads
        self._warps = 8 if self._key_block == 64 else 4
        states = geometry.sequences * geometry.heads
        crowded = states * self._values // 64 >= _ENOUGH_PROGRAMS
        self._strip = self._value_block if crowded else min(self._values, 32)
        self._scan_grid = states, self._values // self._strip
        self._scan_options: dict[str, Any] = {"num_warps": 4, "num_stages": 1 if wide else 2}

    def _work(self, *tile: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._x.q.new_empty(self._geometry.slots, *tile, dtype=dtype or self._dtype)

    def _work_if_erasing(self, *tile: int) -> Tensor | None:
        return self._work(*tile) if self._erases else None

    def pairs(self) -> tuple[Tensor, Tensor | None]:
        p, t = self._work(STEPS, STEPS), self._work_if_erasing(STEPS, STEPS)
        pair_kernel[(self._geometry.slots,)](
            *self._key_side, p, t, *self._counts, self._scale, *self._key_sizes, num_warps=self._warps, num_stages=1
        )
        return p, t

    def _decayed(self) -> tuple[Tensor | None, ...]:
        tile = STEPS, self._keys
        results = (
            self._work(*tile),
            self._work_if_erasing(*tile),
            self._work(*tile),
            self._work(self._keys, dtype=torch.float32),
        )
        decay_kernel[self._geometry.slots, self._key_blocks](
            *self._key_side, *results, *self._counts, self._scale, *self._key_sizes, self._keys
        )
        return results

    def _scan(self, tiles: tuple[Tensor | None, ...], *results: Tensor | None) -> None:
        x, geometry = self._x, self._geometry
        sizes = geometry.key_size, geometry.value_size, _width(x.w), self._keys, self._values, self._strip
        forward_scan_kernel[self._scan_grid](
            x.v,
            x.w,
            *tiles,
            geometry.sequence_table,
            x.initial_state,
            *results,
            *self._counts,
            *sizes,
            **self._scan_options,
        )

    def forward(self, p: Tensor, t: Tensor | None, output_final_state: bool) -> tuple[Tensor, Tensor | None]:
        geometry, out = self._geometry, torch.empty_like(self._x.v)
        shape = geometry.sequences, geometry.heads, geometry.key_size, geometry.value_size
        final = out.new_empty(shape, dtype=torch.float32) if output_final_state else None
        self._scan((*self._decayed(), p, t), final, out, None, None)
        return out, final

    def backward(self, p: Tensor, t: Tensor | None, dout: Tensor, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradients of q, k, v, g, b, w and the initial state. A scalar gate's whole gradient comes as b's."""
        x, geometry = self._x, self._geometry
        tiles = (*self._decayed(), p, t)
        states, dstates = (self._work(self._keys, self._values) for _ in range(2))
        u, dr = (self._work(STEPS, self._values) for _ in range(2))
        dinitial = None if x.initial_state is None else torch.empty_like(x.initial_state)
        self._scan(tiles, None, None, states, u)
        sizes = geometry.key_size, geometry.value_size, self._keys, self._values, self._strip
        reverse_scan_kernel[self._scan_grid](
            dout,
            *tiles,
            geometry.sequence_table,
            dfinal,
            dinitial,
            dstates,
            dr,
            *self._counts,
            *sizes,
            **self._scan_options,
        )
        del tiles
        return *self._input_gradients(dout, u, dr, states, dstates), dinitial

    def _gate_gradient(self, gate: Tensor | None, parts: int) -> Tensor | None:
        if gate is None:
            return None
        return gate.new_empty(parts, *gate.shape, dtype=torch.float32) if gate.dim() == 3 else torch.empty_like(gate)

    def _input_gradients(self, dout: Tensor, u: Tensor, dr: Tensor, *states: Tensor) -> tuple[Tensor | None, ...]:
        x, geometry, all_rows = self._x, self._geometry, self._x.q.shape[:-1].numel()
        dq, dk, dv = torch.empty_like(x.q), torch.empty_like(x.k), torch.empty_like(x.v)
        dg, db = self._gate_gradient(x.g, self._key_blocks), self._gate_gradient(x.b, self._key_blocks + 1)
        tied = _width(x.b) == 1
        dw = db[-1] if tied and db is not None else self._gate_gradient(x.w, 0)
        dpairs = self._work(STEPS, STEPS), self._work_if_erasing(STEPS, STEPS), self._work(STEPS, dtype=torch.float32)
        value_gradient_kernel[(geometry.slots,)](
            *(x.v, x.w, dout, u, dr, geometry.chunk_table, dv, dw, *dpairs, *self._counts),
            *(geometry.value_size, _width(x.w), self._values, self._value_block),
            num_stages=1,
        )
        key_gradient_kernel[geometry.slots, self._key_blocks](
            *(*self._key_side, dout, u, dr, *states, *dpairs, dq, dk, dg, db, *self._counts, all_rows, self._scale),
            *(*self._key_sizes, self._keys, geometry.value_size, self._values, self._value_block),
            num_warps=self._warps,
            num_stages=1,
        )
        for given, norms, gradient in ((x.q, x.q_norms, dq), (x.k, x.k_norms, dk)):
            if norms is not None:
                unit_gradient_kernel[(triton.cdiv(all_rows, STEPS),)](
                    given, norms, gradient, all_rows, geometry.key_size, self._keys
                )
        return dq, dk, dv, _summed(dg, x.g), _summed(db, x.b), None if tied else dw


def _summed(gradient: Tensor | None, gate: Tensor | None) -> Tensor | None:
    return gradient if gradient is None or gate is None or gate.dim() == 4 else gradient.sum(0).to(gate.dtype)
