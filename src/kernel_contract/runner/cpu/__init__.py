"""The runner without a GPU: a real compile for legality, and the repaired interpreter for values."""
