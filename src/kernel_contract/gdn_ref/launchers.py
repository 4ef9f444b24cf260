"""Allocate what each kernel writes, and launch it."""

from typing import NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from kernel_contract.gdn_ref.configs import CHANNEL_DECAY, SCALAR_DECAY, WIDE, needs_fp32
from kernel_contract.gdn_ref.edges import edge_kernel
from kernel_contract.gdn_ref.geometry import STEPS, Geometry
from kernel_contract.gdn_ref.key_gradients import key_gradient_kernel
from kernel_contract.gdn_ref.pairs import pair_kernel
from kernel_contract.gdn_ref.row_gradients import row_gradient_kernel
from kernel_contract.gdn_ref.scans import STRIP, output_kernel, scan_kernel
from kernel_contract.gdn_ref.tiles import NOTE_SIZE
from kernel_contract.gdn_ref.value_gradients import value_gradient_kernel

Tensor = torch.Tensor
Pairs = tuple[Tensor, Tensor | None]  # P and T.


class Operands(NamedTuple):
    """Contiguous inputs. Where one scalar gate both erases and writes, it is `b` and `w` alike."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    b: Tensor | None
    w: Tensor | None
    initial_state: Tensor | None


def _width(gate: Tensor | None) -> int:
    return 0 if gate is None else 1 if gate.dim() == 3 else gate.shape[-1]


def _like(x: Tensor | None) -> Tensor | None:
    return None if x is None else torch.empty_like(x)


class Launcher:
    def __init__(self, x: Operands, geometry: Geometry, scale: float, normalise: bool) -> None:
        self._x, self._geometry, self._normalise = x, geometry, normalise
        self._erases, self._slots = x.b is not None, geometry.slots
        self._g_width, self._b_width, self._w_width = _width(x.g), _width(x.b), _width(x.w)
        wide = needs_fp32(x.q.dtype, geometry, erases=self._erases, scalar_decay=self._g_width == 1)
        self._dtype = torch.float32 if wide else x.q.dtype
        self._config = WIDE if wide else CHANNEL_DECAY if self._g_width > 1 else SCALAR_DECAY
        self._keys, self._values = geometry.padded_keys, geometry.padded_values
        self._notes = self._work(NOTE_SIZE.value, dtype=torch.float32)
        self._where = self._notes, geometry.chunk_table, geometry.length, geometry.heads
        widths = geometry.key_size, self._g_width, self._b_width
        self._key_side = x.q, x.k, x.g, x.b, *self._where, scale, *widths, normalise

    def _work(self, *tile: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._x.q.new_empty((self._slots or 1, *tile), dtype=dtype or self._dtype)

    def _pairs(self) -> Pairs:
        return self._work(STEPS, STEPS), self._work(STEPS, STEPS) if self._erases else None

    def _edges(self) -> tuple[Tensor, Tensor | None, Tensor]:
        tile, half = (STEPS, self._keys), self._erases and self._dtype == torch.bfloat16
        es, ks = self._work(*tile) if self._erases else None, self._work(*tile, dtype=torch.float16 if half else None)
        edges = self._work(*tile), es, ks
        sizes = self._keys, min(self._keys, self._config.edge_keys)
        edge_kernel[(self._slots,)](
            *self._key_side, *sizes, *edges, num_stages=self._config.edge_stages, num_warps=self._config.edge_warps
        )
        return edges

    def _scan(
        self, tiles: tuple[Tensor | None, ...], final: Tensor | None, reverse: tuple[Tensor | None, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        """The state before each chunk, and U. With the `reverse` scan's arguments, that one runs too."""
        x, geometry = self._x, self._geometry
        states = self._work(self._values, self._keys)
        u = torch.empty_like(x.v, dtype=self._dtype) if self._erases else x.v
        if self._config.tma:
            tiles = tuple(None if t is None else TensorDescriptor(t, [len(t) * STEPS, t.shape[2]], [t.shape[2], 1], [STEPS, t.shape[2]]) for t in tiles)
        scan_kernel[geometry.sequences * geometry.heads, self._values // STRIP.value, 2 if reverse else 1](
            *(x.v, x.w, *tiles, self._notes, geometry.sequence_table, geometry.length, geometry.heads),
            *(geometry.key_size, geometry.value_size, self._w_width, self._keys, self._values, self._config.scan_stages, self._config.tma),
            *(x.initial_state, final, states, u, *(reverse or [None] * 5)),
            num_stages=self._config.scan_stages,
        )
        return states, u

    def forward(self, output_final_state: bool) -> tuple[Tensor, Tensor | None, Pairs]:
        geometry, config, edges, pairs = self._geometry, self._config, self._edges(), self._pairs()
        pair_kernel[(self._slots,)](
            *self._key_side,
            min(self._keys, config.pair_keys),
            *pairs,
            num_stages=config.pair_stages,
            num_warps=config.pair_warps,
        )
        out = torch.empty_like(self._x.v)
        shape = geometry.sequences, geometry.heads, geometry.key_size, geometry.value_size
        final = out.new_empty(shape, dtype=torch.float32) if output_final_state else None
        states, u = self._scan((*edges, *pairs), final)
        output_kernel[(self._slots * self._values // STRIP.value,)](
            edges[0], pairs[0], states, u, out, *self._where[1:], geometry.value_size, self._keys, self._values
        )
        return out, final, pairs

    def backward(self, pairs: Pairs, dout: Tensor, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradients of q, k, v, g, b, w and the initial state. A scalar gate's whole gradient comes as b's."""
        x, geometry, config, edges = self._x, self._geometry, self._config, self._edges()
        dstates, dinitial = self._work(self._values, self._keys), _like(x.initial_state)
        dr = torch.empty_like(x.v, dtype=self._dtype if self._erases else None)
        states, u = self._scan((*edges, *pairs), None, (dout, dfinal, dinitial, dstates, dr))
        del edges

        tied, block = self._b_width == 1, min(self._keys, config.key_keys)
        dv, dpairs = torch.empty_like(x.v) if self._erases else dr, self._pairs()
        dw = self._work(STEPS, dtype=torch.float32) if tied else _like(x.w)
        value_gradient_kernel[(self._slots,)](
            *(x.v, x.w, x.g, dout, u, dr, *self._where, geometry.value_size, self._w_width, self._g_width),
            *(min(self._values, config.value_values), dv, dw, *dpairs),
            num_stages=config.value_stages,
            num_warps=config.value_warps,
        )

        parts, (dq, dk, dg, db) = self._keys // block, map(_like, (x.q, x.k, x.g, x.b))
        flows = self._work(parts, STEPS, dtype=torch.float32) if self._g_width == 1 else None
        erasing = self._work(parts, STEPS, dtype=torch.float32) if tied else None
        # dk has the least accuracy to spare, so it is not rounded twice.
        of_unit_keys = torch.empty_like(dk, dtype=torch.float32) if self._normalise else dk
        key_gradient_kernel[(self._slots * parts,)](
            *(*self._key_side, self._keys, block, geometry.value_size, self._values),
            *(dout, u, dr, states, dstates, *dpairs),
            *(dq, of_unit_keys, dg if flows is None else flows, erasing if tied else db),
            num_stages=config.key_stages,
            num_warps=config.key_warps,
            maxnreg=config.key_registers,
        )
        if self._normalise or tied or flows is not None:
            row_gradient_kernel[(self._slots,)](
                *(x.q, x.k, *self._where, geometry.key_size, self._keys, parts, self._normalise),
                *(dq, of_unit_keys, dk, flows, dg, erasing, dw, db),
                num_warps=8 if self._normalise else 2,
            )
        return dq, dk, dv, dg, db, None if tied else dw, dinitial
