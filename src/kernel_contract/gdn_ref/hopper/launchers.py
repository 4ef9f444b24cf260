"""Launch the Gluon kernels in place of their twins."""

import torch

from kernel_contract.gdn_ref.configs import multiprocessors
from kernel_contract.gdn_ref.hopper.key_gradients import hopper_key_gradient_kernel
from kernel_contract.gdn_ref.hopper.pairs import hopper_pair_kernel
from kernel_contract.gdn_ref.hopper.scalar_gradients import hopper_scalar_gradient_kernel
from kernel_contract.gdn_ref.hopper.scalar_pairs import hopper_scalar_pair_kernel
from kernel_contract.gdn_ref.hopper.scans import hopper_scan_kernel
from kernel_contract.gdn_ref.launchers import Launcher, Onward, Reverse, Tensors
from kernel_contract.gdn_ref.scalar_launchers import ScalarLauncher


class HopperLauncher(Launcher):
    def _edges_and_pairs(self, pairs: Tensors) -> Tensors:
        edges = self._new_edges(torch.float16)
        hopper_pair_kernel[(self._slots,)](*self._key_side, self._keys, *edges, *pairs)
        return edges

    def _edges(self) -> Tensors:
        return self._edges_and_pairs((None, None))

    def _launch_scan(
        self, grid: tuple[int, ...], sizes: tuple[object, ...], tiles: Tensors, onward: Onward, reverse: Reverse
    ) -> None:
        if not self._erases or self._keys > 128:  # A wider state would not fit in the registers.
            super()._launch_scan(grid, sizes, tiles, onward, reverse)
            return
        given = self._notes, *tiles[3:], *tiles[:3], self._x.w
        hopper_scan_kernel[grid](*sizes, self._geometry.group, self._w_width, *onward, *reverse, self._x.v, given)

    def _key_gradients(self, tensors: Tensors) -> None:
        pieces, geometry = self._slots * (self._keys // self._key_block), self._geometry
        hopper_key_gradient_kernel[(min(pieces, multiprocessors(self._x.q.device)),)](
            *self._key_side, self._keys, geometry.value_size, self._values, self._slots, *tensors, num_warps=8
        )


class HopperScalarLauncher(ScalarLauncher):
    def _edges_and_pairs(self, pairs: Tensors) -> Tensors:
        # With so few registers, four programs share a multiprocessor.
        hopper_scalar_pair_kernel[(self._slots,)](*self._key_side, self._keys, *pairs, maxnreg=128)
        return ()

    def _launch_scan(
        self, grid: tuple[int, ...], sizes: tuple[object, ...], tiles: Tensors, onward: Onward, reverse: Reverse
    ) -> None:
        x = self._x
        hopper_scan_kernel[grid](
            *sizes, self._geometry.group, 1, *onward, *reverse, x.v, (self._notes, *tiles, x.q, x.k)
        )

    def _input_gradients(self, scanned: Tensors) -> Tensors:
        x, geometry = self._x, self._geometry
        results = [torch.empty_like(each) for each in (x.q, x.k, x.v, x.g, x.b) if each is not None]
        hopper_scalar_gradient_kernel[(min(self._slots // geometry.group, multiprocessors(x.q.device)),)](
            *(x.q, x.k, self._notes, *self._where, self._slots, self._scale, geometry.key_size, geometry.value_size),
            *(self._keys, self._values, self._normalise, geometry.group, x.v, *scanned, *results),
            num_warps=8,
        )
        return *results, None
