"""Problems for the paths of gdn_ref that no gold task takes. Each is the grouped task with a few edits."""

from dataclasses import dataclass

from kernel_contract.tasks.catalog import read_task

Edits = tuple[tuple[str, str], ...]

_GROUPED = "grouped_delta_rule_backward"
_SIZES = "1, 2048, 16, 2, 128, 128"
_UP_TO_256: Edits = (('(16, 128), "value_size": (16, 128)', '(16, 256), "value_size": (16, 256)'),)
_BY_CHANNEL: Edits = (
    ("g[..., None], beta", "g, beta"),
    ("g.exp(), -beta", "g.exp().mT, -beta"),
    (
        "-pace * torch.nn.functional.softplus(torch.randn(batch, length, heads))",
        "-pace[:, None] * torch.nn.functional.softplus(torch.randn(batch, length, heads, key_size))",
    ),
)
_UP_TO_2: Edits = (('"beta": (0, 1)', '"beta": (0, 2)'), ("beta = pace.pow(0.3) *", "beta = 2 *"))
_DECODING: Edits = (
    ('    "backward": True,\n    "training_step": True,\n', ""),
    ('{"length": 256}', '{"key_size": 128, "value_size": 128}'),
    ('"domain": {', '"domain": {"length": (1, 16), '),
    (_SIZES, "64, 1, 16, 2, 128, 128"),
)
_MODEL = """
class ModelNew(torch.nn.Module):
    def forward(self, *inputs):
        return {}(*inputs[:-1], initial_state=inputs[-1], output_final_state=True, use_qk_l2norm_in_kernel=True)
"""


@dataclass(frozen=True)
class Variant:
    function: str  # Of gdn_ref.
    edits: Edits

    @property
    def problem(self) -> str:
        """It has no baseline of its own, so it is timed against its reference."""
        lines = read_task(_GROUPED)[1].splitlines(keepends=True)
        source = "".join(line for line in lines if '"baseline":' not in line)
        for old, new in self.edits:
            if (sites := source.count(old)) != 1:
                raise ValueError(f"{_GROUPED} has {old!r} {sites} times, and an edit needs it once")
            source = source.replace(old, new)
        return source

    @property
    def model(self) -> str:
        return _MODEL.format(self.function)


def _training(sizes: str) -> Edits:
    """Most probes keep sizes that take the bf16 path. Each group is compiled anew, and a gold task varies that."""
    least = '{"length": 512, "key_heads": 8, "key_size": 256, "value_size": 256},\n    "fixed": ["group"],'
    return (_SIZES, sizes), ('{"length": 256},', least)


VARIANTS = {
    "decoding": Variant("fused_recurrent_gated_delta_rule", _DECODING + _UP_TO_256 + _UP_TO_2),
    "kda_decoding": Variant("fused_recurrent_kda", _DECODING + _UP_TO_256 + _UP_TO_2 + _BY_CHANNEL),
    "kda": Variant("chunk_kda", _training("1, 512, 4, 2, 96, 192") + _UP_TO_2 + _BY_CHANNEL + _UP_TO_256),
    "beta_up_to_2": Variant("chunk_gated_delta_rule", _training("1, 1024, 8, 2, 128, 128") + _UP_TO_2),
    "wide": Variant("chunk_gated_delta_rule", _training("1, 512, 8, 2, 256, 192") + _UP_TO_256),
    "wide_kda": Variant("chunk_kda", _training("1, 512, 2, 2, 192, 256") + _BY_CHANNEL + _UP_TO_256),
}
