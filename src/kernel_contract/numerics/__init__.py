"""Error models and comparison: how far from the oracle an honest kernel can be."""
