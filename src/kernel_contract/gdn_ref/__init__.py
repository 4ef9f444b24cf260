"""Chunked Triton kernels, forward and backward, for the gated linear recurrences. See `docs/gdn_ref.md`."""

from kernel_contract.gdn_ref.members import gated_delta_rule, gdn2, gla, kda, linear_attention, ssd

__all__ = ["gated_delta_rule", "gdn2", "gla", "kda", "linear_attention", "ssd"]
