"""Allocate what each kernel writes, and launch it."""

from typing import NamedTuple

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kernel_contract.gdn_ref.configs import Config
from kernel_contract.gdn_ref.edges import edge_kernel
from kernel_contract.gdn_ref.geometry import STEPS, Geometry
from kernel_contract.gdn_ref.key_gradients import key_gradient_kernel
from kernel_contract.gdn_ref.pairs import pair_kernel
from kernel_contract.gdn_ref.parts import JOINED_COLUMNS, join_kernel
from kernel_contract.gdn_ref.row_gradients import row_gradient_kernel
from kernel_contract.gdn_ref.scans import STRIP, scan_kernel
from kernel_contract.gdn_ref.tiles import NOTE_SIZE, NOTE_T_UNIT
from kernel_contract.gdn_ref.value_gradients import value_gradient_kernel

Tensor = torch.Tensor
Pairs = tuple[Tensor, Tensor | None]  # P and T.
Tensors = tuple[Tensor | None, ...]


class Operands(NamedTuple):
    """Contiguous inputs. Where one scalar gate both erases and writes, it is `b` and `w` alike."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    b: Tensor | None
    w: Tensor | None
    initial_state: Tensor | None


class Onward(NamedTuple):
    """What the forward scan reads and writes. With `final` alone it sums up parts, and with nothing it does not run."""

    initial: Tensor | None = None
    final: Tensor | None = None
    states: Tensor | None = None  # Before each chunk.
    u: Tensor | None = None
    out: Tensor | None = None


class Reverse(NamedTuple):
    """What the reverse scan reads and writes. Without `dout`, it does not run."""

    dout: Tensor | None = None
    dfinal: Tensor | None = None
    dinitial: Tensor | None = None
    dstates: Tensor | None = None
    dr: Tensor | None = None


def width_of(gate: Tensor | None) -> int:
    return 0 if gate is None else 1 if gate.dim() == 3 else gate.shape[-1]


def _like(x: Tensor | None) -> Tensor | None:
    return None if x is None else torch.empty_like(x)


def described(tiles: Tensor | None) -> TensorDescriptor | None:
    if tiles is None:
        return None
    slots, height, width = tiles.shape
    return TensorDescriptor(tiles, [slots * height, width], [width, 1], [STEPS, width])


class Launcher:
    def __init__(
        self, x: Operands, config: Config, geometry: Geometry, scale: float, normalise: bool, notes: Tensor | None
    ) -> None:
        """A backward gets the forward's `notes`."""
        self._x, self._config, self._geometry, self._scale, self._normalise = x, config, geometry, scale, normalise
        self._erases, self._slots, self._dtype = x.b is not None, geometry.slots, config.dtype
        self._g_width, self._b_width, self._w_width = width_of(x.g), width_of(x.b), width_of(x.w)
        self._keys, self._values = geometry.padded_keys, geometry.padded_values
        self._notes = notes if notes is not None and config.scalar else self._work(NOTE_SIZE.value, dtype=torch.float32)
        if notes is not None and not config.scalar and self._erases:  # It writes all the others again.
            self._notes[:, NOTE_T_UNIT.value :] = notes[:, NOTE_T_UNIT.value :]
        self._where = geometry.chunk_table, geometry.length, geometry.heads
        widths = geometry.key_size, self._g_width, self._b_width
        self._key_side = x.q, x.k, x.g, x.b, self._notes, *self._where, scale, *widths, normalise, geometry.group
        self._key_block = min(self._keys, config.gradient_keys)
        self._gradient_sizes = self._keys, self._key_block, geometry.value_size, self._values
        self._strips = self._values // STRIP.value

    def forward(self, output_final_state: bool) -> Tensors:
        """The output and the final state, and then what the backward needs: P, T, any summaries and the notes."""
        x, pairs = self._x, self._pairs(self._config.inverse_dtype)
        out, tiles, summaries = torch.empty_like(x.v), (*self._edges_and_pairs(pairs), *pairs), None
        final = out.new_empty(self._geometry.state_shape, dtype=torch.float32) if output_final_state else None
        onward = Onward(x.initial_state, final, out=out)
        if self._geometry.parts > 1:
            maps, starts = summaries = out.new_empty(self._geometry.summary_shape, dtype=torch.float32)
            self._scan(tiles, Onward(final=maps), Reverse())
            self._join(maps, maps, starts, x.initial_state, final)
            onward = Onward(starts, out=out)
        self._scan(tiles, onward, Reverse())
        return out, final, *pairs, summaries, self._notes

    def backward(self, pairs: Pairs, summaries: Tensor | None, dout: Tensor, dfinal: Tensor | None) -> Tensors:
        """The gradients of q, k, v, g, b, w and the initial state. A scalar gate's whole gradient comes as b's."""
        x, tiles, dinitial = self._x, (*self._edges(), *pairs), _like(self._x.initial_state)
        states, dstates = self._work(self._values, self._keys), self._work(self._values, self._keys)
        dr = torch.empty_like(x.v, dtype=self._dtype if self._erases else None)
        u = torch.empty_like(dr) if self._erases else None
        onward, reverse = Onward(x.initial_state, states=states, u=u), Reverse(dout, dfinal, dinitial, dstates, dr)
        if summaries is not None:
            (maps, starts), (own, ends) = summaries, torch.empty_like(summaries)
            self._scan(tiles, Onward(), Reverse(dout, dinitial=own))
            self._join(maps, own, ends, dfinal, dinitial)
            onward, reverse = onward._replace(initial=starts), reverse._replace(dfinal=ends, dinitial=None)
        self._scan(tiles, onward, reverse)
        del tiles
        return *self._input_gradients((dout, x.v if u is None else u, dr, states, dstates)), dinitial

    def _input_gradients(self, scanned: Tensors) -> Tensors:
        """From do, U, dR, the states and their gradients."""
        x = self._x
        dq, dk, dg, db = map(_like, (x.q, x.k, x.g, x.b))
        dv, dw = torch.empty_like(x.v) if self._erases else scanned[2], _like(x.w) if self._w_width > 1 else None
        group, by_head = self._geometry.group, (*x.v.shape[:-1], self._geometry.key_size)
        unfinished = self._normalise or group > 1
        # dk has the least accuracy to spare, so it is not rounded twice.
        for_keys = x.k.new_empty(by_head, dtype=torch.float32) if unfinished else dk
        for_queries = x.q.new_empty(by_head) if group > 1 else dq
        partial_sums = self._gradients(scanned, (for_queries, for_keys, dv, dg, db, dw))
        if unfinished or any(each is not None for each in partial_sums):
            row_gradient_kernel[(self._slots,)](
                *(x.q, x.k, self._notes, *self._where, self._geometry.key_size, self._keys),
                *(self._keys // self._key_block, self._normalise, group),
                *(for_queries, for_keys, dq, dk, *partial_sums, dg, db),
                num_warps=8 if unfinished else 2,
            )
        return dq, dk, dv, dg, db, dw

    def _work(self, *tile: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._x.q.new_empty((self._slots, *tile), dtype=dtype or self._dtype)

    def _pairs(self, t_dtype: torch.dtype | None = None) -> Pairs:
        return self._work(STEPS, STEPS), self._work(STEPS, STEPS, dtype=t_dtype) if self._erases else None

    def _new_edges(self, es_dtype: torch.dtype | None = None) -> Tensors:
        tile, half = (STEPS, self._keys), self._erases and self._dtype == torch.bfloat16
        es = self._work(*tile, dtype=es_dtype) if self._erases else None
        return self._work(*tile), es, self._work(*tile, dtype=torch.float16 if half else None)

    def _edges_and_pairs(self, pairs: Pairs) -> Tensors:
        edges = self._edges()
        pair_kernel[(self._slots,)](*self._key_side, min(self._keys, self._config.pair_keys), *pairs, num_stages=1)
        return edges

    def _edges(self) -> Tensors:
        """QS, ES and KS. This also writes the notes."""
        edges, block = self._new_edges(), min(self._keys, self._config.edge_keys)
        edge_kernel[(self._slots,)](*self._key_side, self._keys, block, *edges, num_stages=1)
        return edges

    def _join(self, maps: Tensor, own: Tensor, *states: Tensor | None) -> None:
        geometry = self._geometry
        join_kernel[(geometry.sequences * geometry.heads, -(-geometry.value_size // JOINED_COLUMNS.value))](
            *(maps, own, *states, geometry.parts, geometry.heads, geometry.key_size, geometry.value_size),
            *(self._keys, self._values, own is not maps),
            num_warps=self._keys // 16,
            num_stages=min(self._config.stages, 2),
        )

    def _scan(self, tiles: Tensors, onward: Onward, reverse: Reverse) -> None:
        geometry, split = self._geometry, self._geometry.parts > 1
        stores = onward.states is not None or onward.out is not None
        runs_onward = stores or onward.final is not None
        width = self._values + self._keys if split else geometry.value_size  # Of the first and last states.
        strips = width // STRIP.value if runs_onward and not stores else self._strips
        grid = geometry.sequences * geometry.parts * geometry.heads, strips, runs_onward + (reverse.dout is not None)
        span = -(-geometry.length // (STEPS * geometry.parts)) if split else None
        sizes = (
            *(geometry.sequence_table, geometry.length, geometry.heads, span, geometry.key_size, geometry.value_size),
            *(self._keys, self._values, width, runs_onward),
        )
        self._launch_scan(grid, sizes, tiles, onward, reverse)

    def _stages(self, onward: Onward) -> int:
        return self._config.stages if onward.out is None else self._config.output_stages

    def _launch_scan(
        self, grid: tuple[int, ...], sizes: tuple[object, ...], tiles: Tensors, onward: Onward, reverse: Reverse
    ) -> None:
        config, dtype = self._config, tl.float32 if self._dtype == torch.float32 else tl.bfloat16
        work, stages = map(described, tiles) if config.descriptors else tiles, self._stages(onward)
        scan_kernel[grid](
            *(*sizes, stages, config.descriptors, self._w_width, dtype),
            *(self._x.v, self._x.w, *work, self._notes, *onward, *reverse),
            num_stages=stages,
        )

    def _gradients(self, scanned: Tensors, results: Tensors) -> Tensors:
        """Gives the partial sums of the scalar gates: the decay's flow, and beta's gradient as b and as w."""
        x, (dq, dk, dv, dg, db, dw), blocks = self._x, results, self._keys // self._key_block
        flows = erasing = writing = None
        if self._g_width == 1:
            dg = flows = self._work(blocks, STEPS, dtype=torch.float32)
        if self._b_width == 1:
            db = erasing = self._work(blocks, STEPS, dtype=torch.float32)
            dw = writing = self._work(STEPS, dtype=torch.float32)
        dpairs = self._pairs()
        value_gradient_kernel[(self._slots,)](
            *(x.v, x.w, x.g, *scanned[:3], self._notes, *self._where, self._geometry.value_size, self._w_width),
            *(self._g_width, self._config.gradient_values, dv, dw, *dpairs),
            num_stages=1,
        )
        self._key_gradients((*scanned, *dpairs, dq, dk, dg, db))
        return flows, erasing, writing

    def _key_gradients(self, tensors: Tensors) -> None:
        key_gradient_kernel[(self._slots * (self._keys // self._key_block),)](
            *self._key_side, *self._gradient_sizes, *tensors, num_stages=self._config.stages
        )
