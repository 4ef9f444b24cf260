"""What makes two tasks one, and the splits that follow from it."""

import ast
import json

import pytest
from sources import problem

from kernel_contract import list_tasks, sample_tasks
from kernel_contract.tasks import catalog
from kernel_contract.tasks.catalog import built_in, read_task
from kernel_contract.tasks.declared import declared, declared_at_start, without_split
from kernel_contract.tasks.families import classify
from kernel_contract.tasks.structure import split_of, structure

ACTIVATIONS = ("relu", "gelu", "silu", "tanh", "sigmoid", "elu", "mish", "softplus")


def key(forward, init="pass", top=""):
    body = forward if "return" in forward else f"return {forward}"
    lines = [top, "class Model(nn.Module):", f" def __init__(self, n): {init}", f" def forward(self, x, y, z): {body}"]
    return structure(ast.parse("\n".join(lines)))


def chain(first, second, size=8):
    return problem(f"torch.nn.functional.{first}(torch.nn.functional.{second}(x))", top=f"rows, cols = {size}, 16")


@pytest.fixture
def imported(tmp_path):
    for first in ACTIVATIONS:
        for second in ACTIVATIONS:
            for size in range(2, 6):
                (tmp_path / f"{first}-{second}-{size}.py").write_text(chain(first, second, size))
    return tmp_path


@pytest.mark.parametrize(
    "spellings",
    [
        [("F.silu(x)",), ("x * torch.sigmoid(x)",), ("self.act(x.float()).to(x.dtype)", "self.act = nn.SiLU()")],
        [
            ("F.linear(x, y, z).relu()",),
            ("torch.relu((x @ y.T + z) / 2)",),
            ("self.net(x)", "self.net = nn.Sequential(nn.Linear(n, n), nn.ReLU(inplace=True))"),
            ("h = self.fc(x); h += self.b; h.relu_(); return h", "self.fc = nn.Linear(n, n); self.b = nn.Parameter(n)"),
        ],
        [
            ("x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * y",),
            ("x / torch.sqrt(torch.mean(x**2, dim=1, keepdim=True) + self.eps)", "self.eps = 1e-5"),
            ("self.norm(x)", "self.norm = nn.RMSNorm(n)"),
            ("run(x)", "pass", "def run(a): return a / (a * a).sum().sqrt()"),
        ],
        [("F.gelu(x)",), ("0.5 * x * (1 + torch.tanh(0.79 * (x + 0.044715 * x.pow(3))))",)],
        [
            ("F.scaled_dot_product_attention(x, y, z, is_causal=True)",),
            ("(x @ y.mT / x.shape[-1] ** 0.5).masked_fill(torch.ones(4, 4).triu(1), -1e9).softmax(-1) @ z",),
        ],
        [("(x + y).tanh()",), ("h = y + x; return torch.tanh(h), h",)],
    ],
)
def test_spellings_of_one_computation_are_one_structure(spellings):
    assert len({key(*each) for each in spellings}) == 1


def test_other_computations_are_other_structures():
    forwards = [
        "x * torch.sigmoid(x)",
        "x * torch.sigmoid(y)",
        "F.silu(x) * y",
        "F.silu(x + y)",
        "F.silu(x) + y",
        "x.relu().tanh()",
        "x.tanh().relu()",
        "x.relu(), x.tanh()",
        "(x @ y).relu()",
        "x.relu() @ y",
        "x[y]",
    ]
    assert len(set(map(key, forwards))) == len(forwards)


def test_odd_code_has_a_structure():
    assert key("f(x)", top="def f(a): return f(f(a)) + f(a)") != key("x" + ".relu()" * 150)
    assert structure(ast.parse("a.relu()")) != structure(ast.parse("a.tanh()"))


def test_keys_are_as_released():
    """A change would move users' tasks from one split to the other."""
    tasks = "adamw_step", "causal_attention", "causal_conv1d", "expert_combine", "geglu", "layer_norm", "rms_norm"
    sources = [read_task(task)[1] for task in tasks] + [chain("relu", name) for name in ACTIVATIONS]
    assert catalog.digest_of("".join(structure(ast.parse(source)) for source in sources)) == "f03091f6c3774a2f"
    assert [split_of(f"{n:x}") for n in (0, 1, 9, 10)] == ["test", "train", "train", "test"]


def test_imported_problems_are_split_by_their_structure(imported):
    tasks = list_tasks(imported)
    splits = {(task.id.rpartition("-")[0], task.split) for task in tasks}
    assert len(splits) == len(ACTIVATIONS) ** 2
    assert 2 <= sum(split == "test" for _, split in splits) <= 14
    for task in tasks[::4]:
        assert list_tasks(task.id) == [task] and classify(read_task(task.id)[1])[0] == task.split
    assert {task.split for task in sample_tasks(500, seed=0, sources=imported)} == {"train"}


def test_a_contract_decides_the_split_and_a_lone_problem_can_still_be_trained_on(imported):
    held = list_tasks(imported, split="test")[0].id
    with pytest.warns(UserWarning, match="taken as train"):
        assert [task.id for task in sample_tasks(1, seed=0, sources=held)] == [held]
    (imported / "own.py").write_text(read_task(held)[1] + "\ncontract = {}\n")
    assert list_tasks(imported / "own.py")[0].split == "train"


def test_a_large_folder_is_parsed_once_and_again_where_it_changes(imported, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("KCONTRACT_CACHE", str(cache := tmp_path_factory.mktemp("cache")))
    first, parsed = list_tasks(imported), []
    monkeypatch.setattr(catalog, "declared", lambda tree: parsed.append(tree) or declared(tree))
    assert list_tasks(imported) == first and not parsed
    (imported / "elu-elu-2.py").write_text(chain("elu", "elu") + "\ncontract = {'level': 3}\n")
    assert list_tasks(imported)[0].level == 3 and len(parsed) == 1
    (stored,) = cache.rglob("*.json")
    stored.write_text(json.dumps({"damaged": 1}))
    assert list_tasks(imported)[1:] == first[1:]


def test_the_start_of_a_file_says_what_the_whole_does():
    sources = [read_task(task)[1] for task in built_in()]
    quick = [source for source in sources if declared_at_start(source)]
    assert len(quick) > 40 and all(declared_at_start(source) == declared(ast.parse(source)) for source in quick)
    test = read_task("argmax")[1]
    assert declared(ast.parse(without_split(test))) == declared_at_start(test)._replace(split="train")
    for other in (f"{test}\ncontract = dict(level=4)", test.replace('"level": 1', '"level": LEVEL')):
        assert declared_at_start(other) is None
