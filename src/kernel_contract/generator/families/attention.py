"""Attention, with its norms, biases, masks and gates."""

from kernel_contract.generator import common, scores
from kernel_contract.generator.draft import Draft
from kernel_contract.generator.step import Step, Tensor

_NORMED = "{0} = {0} * torch.rsqrt({0}.square().mean(-1, keepdim=True) + 1e-6)"
_SHARED = "{0} = {0}.repeat_interleave(q.shape[1] // {0}.shape[1], dim=1)"
_HEAD_NORM = Step("normalise each head", "{h} * torch.rsqrt({h}.square().mean(-1, keepdim=True) + 1e-6)")


def compose(d: Draft) -> None:
    model, length = d.model, d.chance.of((512, 1024))
    d.size(batch=d.count_for(model.heads * length**2 // 2), heads=model.heads, length=length)
    d.size(head_size=model.head_size)
    d.parts.terms |= {"fixed": ["head_size"], "spread": 2}
    d.parts.has_products, d.parts.backward = True, d.parts.backward and d.chance.below(0.4)
    d.start("q", Tensor("batch, heads, length, head_size"))
    keys = Tensor("batch, heads, length, head_size")
    shared = model.key_heads < model.heads
    if shared:
        d.size(key_heads=model.key_heads, group=model.heads // model.key_heads)
        keys = Tensor("batch, key_heads, length, head_size")
        d.derive(heads="key_heads * group")
    normed = d.pick(False, True)
    d.name = "scores"
    d.take(
        Step(
            f"score {'normalised ' * normed}queries against {'shared ' * shared}keys",
            "queries, keys, values = {h}, {k}, {v}",
            *[_NORMED.format(name) for name in ("queries", "keys") if normed],
            *[_SHARED.format(name) for name in ("keys", "values") if shared],
            "queries @ keys.mT * q.shape[-1] ** -0.5",
            k=keys,
            v=Tensor(keys.sizes, widened=False),
            gives="batch, heads, length, length",
            level=4,
        )
    )
    scores.adjust(d)
    d.name = "weights"
    d.then(*scores.WEIGHTINGS)
    d.name = "out"
    d.take(Step("attend", "({h}.to({dtype}) @ values).float()", gives="batch, heads, length, head_size"))
    d.then(None, common.SIGMOID_GATE, common.SILU_GATE, _HEAD_NORM)
    d.finish()
