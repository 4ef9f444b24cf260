"""Launch the kernels for bf16 and a decay that is scalar or absent."""

from triton.language.target_info import cuda_capability_geq
from triton.tools.tensor_descriptor import TensorDescriptor

from kernel_contract.gdn_ref.geometry import STEPS
from kernel_contract.gdn_ref.launchers import Launcher, Onward, Pairs, Reverse, Tensor, Tensors, described
from kernel_contract.gdn_ref.scalar_gradients import scalar_gradient_kernel
from kernel_contract.gdn_ref.scalar_scans import factor_kernel, scalar_scan_kernel
from kernel_contract.gdn_ref.scans import STRIP


def _by_head(tokens: Tensor | None, columns: int) -> TensorDescriptor | None:
    """Reads past a sequence's end or a head's width give zeros, and writes there are dropped."""
    if tokens is None:
        return None
    batch, length, heads, width = tokens.shape
    strides = [length * heads * width, width, heads * width, 1]
    return TensorDescriptor(tokens, [batch, heads, length, width], strides, [1, 1, STEPS, columns])


class ScalarLauncher(Launcher):
    def _edges_and_pairs(self, pairs: Pairs) -> Tensors:
        factor_kernel[(self._slots,)](*self._key_side, self._keys)
        return super()._edges_and_pairs(pairs)

    def _edges(self) -> Tensors:
        return ()

    def _launch_scan(
        self, grid: tuple[int, ...], sizes: tuple[object, ...], tiles: Tensors, onward: Onward, reverse: Reverse
    ) -> None:
        x, geometry, (p, t) = self._x, self._geometry, tiles
        p, q = (None, None) if reverse.dout is None and onward.out is None else (p, x.q)
        work, keys = (t, onward.states, p, reverse.dstates), (x.k, q)
        values = x.v, onward.u, onward.out, reverse.dout, reverse.dr
        tensors: tuple[object, ...] = (self._notes, *work, *keys, *values)
        describes = self._config.descriptors and geometry.chunk_table is None
        # For Blackwell, Triton 3.6 cannot pipeline the copy engine's stores in a scan that does not erase.
        describes = describes and (self._erases or not cuda_capability_geq(10))
        if describes:
            tensors = (
                TensorDescriptor.from_tensor(self._notes, [1, STEPS]),
                *map(described, work),
                *(_by_head(each, self._keys) for each in keys),
                *(_by_head(each, STRIP.value) for each in values),
            )
        ends, stages = (onward.initial, onward.final, reverse.dfinal, reverse.dinitial), self._stages(onward)
        scalar_scan_kernel[grid](*sizes, stages, describes, geometry.group, *ends, *tensors, num_stages=stages)

    def _gradients(self, scanned: Tensors, results: Tensors) -> Tensors:
        block = self._values if self._values <= self._config.gradient_values else STRIP.value
        arguments = *self._key_side, *self._gradient_sizes, block, self._x.v, *scanned, *results[:-1]
        scalar_gradient_kernel[(self._slots,)](*arguments, num_stages=1)
        return None, None, None
