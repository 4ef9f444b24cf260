"""Example inputs at other sizes."""

import pytest
import torch
import torch.nn.functional as F

from kernel_contract.functions.ties import tied
from kernel_contract.functions.writing import write
from kernel_contract.tasks.problem import Problem


def written(folder, reference, *inputs, **contract):
    path, _ = write(torch.add, reference, list(inputs), contract, folder)
    return Problem(path.name, path.read_text())


def at(problem, **sizes):
    return problem.module(tuple(sizes.items())).get_inputs()


def test_examples_keep_their_values_and_their_meaning_at_other_sizes(tmp_path):
    logits, labels, offsets = torch.randn(20, 6).T, torch.tensor([19, 3, -100, 0, 7, 7]), torch.tensor([0, 4, 9])
    more = {"rows": torch.ones(9), "offsets": offsets, "shape": logits.shape[:1]}
    problem = written(tmp_path, lambda logits, labels, classes, more: logits, logits, labels, 20, more)
    own = at(problem)
    assert torch.equal(own[0], logits) and own[0].stride() == logits.stride() and torch.equal(own[1], labels)
    small = at(problem, logits_0=8, labels_0=8, logits_1=5)
    assert (small[0].shape, small[1].tolist(), small[2]) == ((8, 5), [4, 1, -100, 0, 1, 1, 4, 1], 5)
    assert {*problem.contract.fixed} == {"more_rows_0", "more_offsets_0"}


@pytest.mark.parametrize("highest", [1, 5, 60])
def test_indices_stay_within_every_size_that_they_may_point_into(tmp_path, highest):
    problem = written(tmp_path, lambda ids, table: table[ids], torch.tensor([highest, 0, 1]), torch.randn(500, 64))
    for rows, width in ((1, 256), (3, 256), (2000, 1)):
        assert 0 <= at(problem, table_0=rows, table_1=width)[0].max() < rows


@pytest.mark.parametrize(
    ("reference", "values", "most"),
    [(lambda x, ids: x, [0, 2, 19], 79), (lambda x, ids: x, [2, 0, 1], 79), (lambda x, lens: x, [0, 3, 20], 80)],
)
def test_indices_and_lengths_that_happen_to_be_in_order_still_follow_their_size(tmp_path, reference, values, most):
    problem = written(tmp_path, reference, torch.randn(20), torch.tensor(values))
    assert not problem.contract.fixed and at(problem, x_0=80)[1].max() == most


def test_indices_from_the_end_stay_within_their_size(tmp_path):
    problem = written(tmp_path, lambda x, ids: x[ids], torch.randn(20), torch.tensor([-20, 19, -1]))
    assert at(problem, x_0=3)[1].tolist() == [-3, 2, -1]


def test_lengths_reach_the_end_of_the_row_and_never_become_zero(tmp_path):
    x, lengths = torch.randn(3, 128, 256), torch.tensor([50, 1, 9])
    guessed = written(tmp_path, lambda x, lengths: x, x, lengths)
    assert at(guessed, x_1=7)[1].tolist() == [7, 1, 1]
    declared = written(tmp_path, lambda x, lengths: x, x, lengths, domain={"lengths": (1, 128)})
    assert at(declared, x_1=100, x_2=3)[1].tolist() == [100, 2, 18]


@pytest.mark.parametrize(
    ("reference", "shapes", "groups"),
    [
        (torch.matmul, [(8, 8), (8, 8)], "00, 01 10, 11"),
        (torch.bmm, [(8, 8, 8), (8, 8, 8)], "00 10, 01, 02 11, 12"),
        (F.linear, [(5, 8), (8, 8), (8,)], "00, 01 11, 10 20"),
        (lambda x, y, z: x + y * z, [(8, 8)] * 3, "00 10 20, 01 11 21"),
        (F.scaled_dot_product_attention, [(1, 8, 8)] * 3, "01 11 21, 02 12 22"),
        (lambda x, w: torch.linalg.solve(x + torch.eye(len(x)), w), [(8, 8), (8,)], "00 01 10"),
    ],
)
def test_a_square_example_ties_only_the_sizes_that_belong_together(reference, shapes, groups):
    found = tied(reference, [torch.rand(shape) for shape in shapes])
    assert ", ".join(sorted(" ".join(f"{leaf}{dim}" for leaf, dim in sorted(group)) for group in found)) == groups
