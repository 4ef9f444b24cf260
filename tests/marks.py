import pytest


def slow(*values):
    """A case that `./run test` leaves out, since a quicker one of its kind stays in."""
    return pytest.param(*values, marks=pytest.mark.slow)
