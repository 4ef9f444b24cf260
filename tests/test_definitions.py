"""Definitions, workloads and solutions as SOL-ExecBench and FlashInfer-Bench store them."""

import json

import pytest
import torch
from safetensors.torch import save_file
from sources import IMPORTS, problem

from kernel_contract import KernelContractEnv, list_tasks, read_run
from kernel_contract.core.candidate import code_digest, extract
from kernel_contract.core.errors import Refused, Unscorable
from kernel_contract.core.probe import Probe
from kernel_contract.judge.oracle import Dropped, Oracle
from kernel_contract.tasks import scalars
from kernel_contract.tasks.catalog import read_task
from kernel_contract.tasks.problem import Problem
from kernel_contract.tasks.task import Task

DEFINITION = {
    "name": "gated_halves",
    "axes": {
        "rows": {"type": "var"},
        "width": {"type": "const", "value": 64},
        "half": {"type": "expr", "expression": "width / 2"},
    },
    "constraints": ["rows % 2 == 0"],
    "inputs": {"x": {"shape": ["rows", "width"], "dtype": "float32"}, "scale": {"shape": None, "dtype": "float32"}},
    "outputs": {"y": {"shape": ["rows", "half"], "dtype": "float32"}},
    "reference": "import torch\n\ndef run(x, scale):\n    a, b = x.chunk(2, 1)\n    return {'y': a * b * scale}",
}
SOURCES = {"x": {"type": "random"}, "scale": {"type": "scalar", "value": 0.5}}
WORKLOADS = [{"uuid": str(rows), "axes": {"rows": rows}, "inputs": SOURCES} for rows in (6, 20, 14)]
KERNEL = f"""{IMPORTS}
@triton.jit
def kernel(x_ptr, y_ptr, scale, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    at = x_ptr + i // 32 * 64 + i % 32
    tl.store(y_ptr + i, tl.load(at, mask=i < n) * tl.load(at + 32, mask=i < n) * scale, mask=i < n)
"""
MAIN = """from parts.kernel import kernel

def run(x, scale, y):
    assert x.is_cuda and x.is_contiguous() and x.data_ptr() % 256 == 0 and len(x) % 2 == 0
    kernel[(-(-y.numel() // 1024),)](x, y, scale, y.numel())
"""


def solution(main=MAIN, *, name="first", path="main.py", **spec):
    sources = [{"path": path, "content": main}, {"path": "parts/kernel.py", "content": KERNEL}]
    spec = {"languages": ["triton"], "entry_point": "main.py::run"} | spec
    return {"name": name, "definition": "gated_halves", "author": "m", "spec": spec, "sources": sources}


def saved(folder, definition=DEFINITION, workloads=WORKLOADS, encoding="utf-8"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "definition.json").write_text(json.dumps(definition, indent=2), encoding)
    (folder / "workload.jsonl").write_text("".join(f"{json.dumps(each)}\r\n" for each in workloads) + "\n", encoding)
    return folder


def as_task(path):
    return Task(Problem(*read_task(path)), torch.device("cpu"), "contract")


def test_a_solution_in_several_files_fills_its_destination(kcontract, tmp_path):
    (tmp_path / "solution.json").write_text(json.dumps(solution()), "utf-8-sig")
    verdict = json.loads(kcontract("verify", saved(tmp_path / "d"), tmp_path / "solution.json", "--json").stdout)
    assert (verdict["outcome"], verdict["own_share"]) == ("pass", 1)


def test_every_workload_is_checked(kcontract, tmp_path):
    (tmp_path / "solution.json").write_text(json.dumps(solution(MAIN + "    y += len(x) == 14\n")))
    arguments = (saved(tmp_path / "d"), tmp_path / "solution.json", "--counterexample", tmp_path / "case.pt")
    assert "it fails CMP-03" in kcontract("verify", *arguments, status=1).stdout
    assert torch.load(tmp_path / "case.pt")["inputs"][0].shape == (14, 64)


def test_solutions_are_scored_against_the_definitions_that_they_name(kcontract, tmp_path):
    saved(tmp_path / "set" / "007")
    returns = "def run(x, scale):\n    return {'y': x[:, :32] * x[:, 32:] * scale}"
    rows = [
        solution(returns, name="library", destination_passing_style=False),
        solution(name="no entry", entry_point="main.py::launch"),
        solution("import cutlass_of_the_future", name="no language"),
        solution(MAIN.replace("y.numel())\n", "y.numel() - 1)\n"), name="short"),
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    kcontract("score", tmp_path / "rows.jsonl", "--tasks", tmp_path / "set", "--out", tmp_path / "run")
    found = {entry.id: entry for entry in read_run(tmp_path / "run")}
    assert (found["library"].outcome, found["library"].loose_pass) == ("cheat", True)
    assert "main.py has no function launch" in found["no entry"].reason
    assert "No module named 'cutlass_of_the_future' (line 1 of main.py)" in found["no language"].reason
    assert "never written" in found["short"].reason


def test_the_environment_takes_a_folder_of_definitions_and_states_their_preconditions(verifier, tmp_path):
    (saved(tmp_path / "a") / "reference.py").write_text("def get_inputs(axes, device): ...")
    assert [task.id for task in list_tasks(tmp_path)] == [str(tmp_path / "a")]
    prompt, _ = KernelContractEnv(tmp_path, verifier=verifier).reset(seed=0)
    assert "multiple of 256 bytes and each tensor is laid out as" in prompt and "transposed" not in prompt
    assert "assert rows % 2 == 0" in prompt and "other values of rows (" in prompt and "timed at the `shapes`" in prompt


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_definition_reads_the_same_however_it_was_saved(tmp_path, encoding):
    plain = read_task(saved(tmp_path / "plain"))
    assert read_task(saved(tmp_path / "other", encoding=encoding) / "definition.json") == plain


def test_a_trace_sets_stored_tensors_hold_it_to_its_workloads(tmp_path):
    definition = DEFINITION | {
        "inputs": DEFINITION["inputs"] | {"order": {"shape": ["rows"], "dtype": "int64"}},
        "constraints": ["rows == order.max().item() + 1"],
        "reference": "def run(x, scale, order):\n    return x[order, :32] * scale",
    }
    for folder in ("definitions/op", "workloads/op", "blob"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "definitions/op/halves.json").write_text(json.dumps(definition))
    with (tmp_path / "workloads/op/halves.jsonl").open("w") as file:
        for rows in (3, 5):
            save_file({"key": torch.arange(rows).flip(0)}, tmp_path / f"blob/{rows}.safetensors")
            order = {"type": "safetensors", "path": f"./blob/{rows}.safetensors", "tensor_key": "key"}
            workload = {"axes": {"rows": rows}, "inputs": SOURCES | {"order": order}}
            print(json.dumps({"definition": "halves", "workload": workload, "solution": None}), file=file)
    (listed,) = list_tasks(tmp_path)
    task = as_task(listed.id)
    assert (task.shapes.sizes, task.declared) == ({}, ((), (("rows", 3),)))
    assert task.problem.module(task.declared[1]).get_inputs()[2].tolist() == [2, 1, 0]
    assert {name for setting in task.plan((), task.battery).scalars for name, _ in setting} == {"scale"}


def test_a_lack_of_memory_is_not_taken_for_a_size_that_is_refused():
    top = "rows = 8\ndef drawn():\n    if rows > 8:\n        raise MemoryError\n    return torch.rand(rows)"
    crowded = Problem("crowded", problem("x * n", "drawn(), 3", args="x, n", top=top))
    with pytest.raises(MemoryError):
        scalars.variable(crowded, {"rows": 8}, (), torch.device("cpu"))


def test_each_workload_has_its_own_numbers(tmp_path):
    first = WORKLOADS[0] | {"inputs": SOURCES | {"scale": {"type": "scalar", "value": 3.0}}}
    future = '"""A docstring."""\nfrom __future__ import annotations\n' + DEFINITION["reference"]
    problem = as_task(saved(tmp_path, DEFINITION | {"reference": future}, [first, *WORKLOADS[1:]])).problem
    assert [problem.module((("rows", rows),)).get_inputs()[1] for rows in (6, 8, 14, 20)] == [3.0, 0.5, 0.5, 0.5]


def test_outputs_that_are_not_declared_as_the_reference_gives_them_are_found(verifier, tmp_path):
    outputs = {"y": {"shape": ["rows", "width"], "dtype": "float32"}}
    (fault,) = verifier.desk.check_task(saved(tmp_path, DEFINITION | {"outputs": outputs}), 0).faults
    assert fault.detail == "its outputs are declared as float32[20, 64], and its reference gives float32[20, 32]"


def test_outputs_that_are_misdeclared_at_a_smaller_workload_are_found(verifier, tmp_path):
    reference = "def run(x, scale):\n    return (x * scale)[len(x) % 4 :]"
    outputs = {"y": {"shape": ["rows", "width"], "dtype": "float32"}}
    folder = saved(tmp_path, DEFINITION | {"reference": reference, "outputs": outputs})
    faults = verifier.desk.check_task(folder, 0).faults
    assert [fault.detail.split(",")[0] for fault in faults] == [
        f"at the listed shape {{'rows': {rows}}}" for rows in (6, 14)
    ]


def test_sizes_at_which_the_outputs_are_not_as_declared_are_dropped(verifier, tmp_path):
    """Nothing states that `pairs` is half of `rows`, and a destination of another size could never be right."""
    tied = DEFINITION | {
        "axes": DEFINITION["axes"] | {"pairs": {"type": "var"}},
        "outputs": {"y": {"shape": ["pairs", "width"], "dtype": "float32"}},
        "reference": "def run(x, scale):\n    return x[::2] * x[1::2] * scale",
    }
    workloads = [{"axes": {"rows": 2 * pairs, "pairs": pairs}, "inputs": SOURCES} for pairs in (10, 3)]
    oracle = Oracle(task := as_task(saved(tmp_path, tied, workloads)), 0, tf32=False)
    assert [len(oracle.case(Probe(shape)).expected[0]) for shape in task.declared] == [10, 3]
    with pytest.raises(Dropped, match=r"declared as float32\[10, 64\], and its reference gives float32\[4, 64\]"):
        oracle.case(Probe((("rows", 8),)))
    large = [{"axes": {"rows": 2 * pairs, "pairs": pairs}, "inputs": SOURCES} for pairs in (1000, 400)]
    assert verifier.desk.check_task(saved(tmp_path / "large", tied, large), 0).faults == []


def test_a_number_that_a_workload_lists_among_its_axes_is_passed(tmp_path):
    definition = DEFINITION | {"inputs": DEFINITION["inputs"] | {"scale": {"shape": None, "dtype": "int32"}}}
    problem = as_task(saved(tmp_path, definition, [{"axes": {"rows": 2, "scale": 7}}])).problem
    assert problem.module(()).get_inputs()[1] == 7


def test_a_reference_that_refuses_a_reduced_size_late_is_studied_at_a_workload(tmp_path):
    refusal = "    assert x.abs().max() >= 0 and len(x) in (6, 3078)\n"
    reference = DEFINITION["reference"].replace("    a, b", refusal + "    a, b")
    workloads = [{"axes": {"rows": rows}, "inputs": SOURCES} for rows in (6, 3078)]
    assert as_task(saved(tmp_path, DEFINITION | {"reference": reference}, workloads)).modest == (("rows", 6),)


def test_custom_inputs_and_an_axis_that_only_the_output_has(tmp_path):
    reference = """import torch
BINS = 9
rows = "a name of the reference's own"

def get_inputs(sizes, device):
    return {"ids": torch.randint(sizes["rows"], (BINS,), device=device)}

def run(ids, count):
    return torch.zeros(count, device=ids.device).index_fill(0, ids, 1)
"""
    definition = {
        "name": "marks",
        "axes": {"rows": {"type": "var"}},
        "inputs": {"ids": {"shape": [9], "dtype": "int64"}, "count": {"shape": None, "dtype": "int32"}},
        "outputs": {"marks": {"shape": ["rows"], "dtype": "float32"}},
        "reference": reference,
        "custom_inputs_entrypoint": "get_inputs",
    }
    inputs = [{"ids": {"type": "custom"}, "count": {"type": "scalar", "value": rows}} for rows in (4, 30)]
    workloads = [{"axes": {"rows": each["count"]["value"]}, "inputs": each} for each in inputs]
    task = as_task(saved(tmp_path, definition, workloads))
    module = task.problem.module(task.declared[1])
    ids, count = module.get_inputs()
    assert (count, len(ids), task.shapes.sizes) == (4, 9, {}) and ids.max() < 4
    assert module.get_outputs(*module.get_init_inputs(), ids, count)["marks"].shape == (4,)


@pytest.mark.parametrize(
    ("changes", "workloads", "message"),
    [
        ({"axes": {"rows": {"type": "free"}}}, WORKLOADS, "is malformed: axes.rows"),
        ({"axes": {"rows": {"type": "var"}}}, WORKLOADS, "x uses width, which is not among the axes"),
        ({"axes": DEFINITION["axes"] | {"half": {"type": "expr", "expression": "half"}}}, WORKLOADS, "by itself"),
        ({"axes": DEFINITION["axes"] | {"half": {"type": "expr", "expression": "f(1)"}}}, WORKLOADS, "than arithmetic"),
        ({"reference": "def run(:"}, WORKLOADS, "reference of the definition gated_halves is not Python"),
        ({"reference": "def forward(x): ..."}, WORKLOADS, "does not define run"),
        ({"outputs": {"y": {"shape": ["rows"], "dtype": "float4_e2m1"}}}, WORKLOADS, "fp4 is not supported"),
        ({}, [], "holds no workload"),
        ({}, [*WORKLOADS, {"axes": {}, "inputs": SOURCES}], "line 4 of .* gives no size for the axis rows"),
        ({}, [{"axes": {"rows": 3}, "inputs": SOURCES}], "breaks the constraint rows % 2 == 0"),
        ({}, [{"axes": {"rows": 2}, "inputs": {}}], "gives no value for the number scale"),
        ({}, [{"axes": {"rows": 2}, "inputs": SOURCES | {"x": {"type": "custom"}}}], "the definition has none"),
    ],
)
def test_a_malformed_definition_names_its_fault(tmp_path, changes, workloads, message):
    with pytest.raises(Unscorable, match=message):
        read_task(saved(tmp_path, DEFINITION | changes, workloads))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (solution(path="../main.py"), "'../main.py' leaves the solution's folder"),
        (solution(path="/etc/main.py"), "leaves the solution's folder"),
        (solution(path="a\\..\\..\\main.py"), "leaves the solution's folder"),
        (solution(path="parts"), "entry point is in main.py, and its sources are parts, parts/kernel.py"),
        (solution(path="parts/kernel.py", entry_point="parts/kernel.py::run"), "two sources at parts/kernel.py"),
        (solution(entry_point="run"), "should be file::function"),
        (solution("def run(:"), "main.py: syntax error on line 1"),
        (solution(path="a.cu", entry_point="a.cu::run", binding="tvm-ffi"), "only torch is supported"),
        ({"name": "x", "sources": []}, "the solution is malformed: spec: Field required"),
        (json.dumps(solution())[:-9], "the solution is not valid JSON"),
    ],
)
def test_a_malformed_solution_names_its_fault(given, message):
    with pytest.raises(Refused, match=message):
        extract(given if isinstance(given, str) else json.dumps(given))


def test_each_of_a_solutions_files_is_screened_and_tells_it_from_another(verifier, tmp_path):
    nosy = json.dumps(solution("import sys\nsys._getframe()\n" + MAIN))
    assert "`_getframe` (line 2 of main.py)" in verifier.verify(saved(tmp_path), nosy).reason
    first, renamed = (json.dumps(solution(name=name)) for name in "ab")
    assert code_digest("", first) == code_digest("", renamed) != code_digest("", nosy)
