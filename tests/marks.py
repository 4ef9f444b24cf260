import pytest


def slow(*values):
    """A case that `./run test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)
