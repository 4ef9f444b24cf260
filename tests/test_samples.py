"""Reading samples. Nothing is judged here."""

import csv
import gzip
import io
import json

import pyarrow.parquet
import pytest
from records import write_rows
from sources import RELU, elementwise

from kernel_contract.core.candidate import as_candidate, extract
from kernel_contract.runs.records import RunError
from kernel_contract.scoring.inputs import Inputs

ROWS = [
    {"id": "1", "task": "gelu", "completion": elementwise(top="# café; a, b")},
    {"id": "2", "task": "swiglu", "completion": 'He said "no";\n\nid,task,completion'},
    {"id": "3", "task": "gelu", "completion": ""},
]


def read(path, **options):
    return [sample for sample, _ in Inputs([path], **options)]


def as_csv(delimiter=",", header=("id", "task", "completion"), rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def as_parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "plain.jsonl": LINES.encode(),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "lines.json": LINES.encode(),
    "array.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "array.jsonl": json.dumps(ROWS).encode(),
    "wrapped.json": json.dumps({"note": "x", "samples": ROWS}, indent=1).encode(),
    "by_id.json": json.dumps({r["id"]: {"task": r["task"], "Completion": r["completion"]} for r in ROWS}).encode(),
    "plain.csv": as_csv().encode(),
    "excel.csv": as_csv(";", ("ID", " Task", "Completion ")).replace("\n", "\r\n").encode("utf-8-sig"),
    "ansi.csv": as_csv(";").encode("cp1252"),
    "titled.csv": f"Kernels by task, March,\n,,\n\n{as_csv()},,\n\n".encode(),
    "unicode.txt": as_csv("\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(as_csv().encode()),
    "table.parquet": as_parquet(
        [row | {"id": float(row["id"]), "completion": row["completion"] or None} for row in ROWS]
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_samples(name, tmp_path):
    (tmp_path / name).write_bytes(FORMS[name])
    assert [{key: getattr(s, key) for key in ROWS[0]} for s in read(tmp_path / name) if s.kind == "sample"] == ROWS
    assert len(read(tmp_path / name)) == len(ROWS)


def test_a_long_json_array_is_streamed_with_its_line_numbers(tmp_path):
    rows = [{"id": str(n), "task": "gelu", "completion": "x" * 300_000} for n in range(12)]
    (tmp_path / "a.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + ",\n{oops}]")
    *good, rest = read(tmp_path / "a.json")
    assert [sample.origin for sample in good] == [f"a.json, line {n + 2}" for n in range(12)]
    assert "the item on line 14 is not valid JSON" in rest.fault


def test_bad_rows_name_their_line_and_cause_and_the_rest_go_on(tmp_path):
    rows = {
        "not valid JSON": '{"id": "x", "task',
        "a JSON list": "[1]",
        "has no completion": {"task": "gelu"},
        "neither a task nor a reference": {"completion": "x"},
        "Did you mean the built-in task gelu": {"task": "gelo", "completion": "x"},
        "of type dict": {"task": "gelu", "completion": {"a": 1}},
        "belongs in the column reference": {"task": RELU, "completion": "x"},
        "cannot be read": {"task": "x" * 5000, "completion": "x"},
    }
    *bad, good, again = read(write_rows(tmp_path / "s.jsonl", [*rows.values(), ROWS[0], ROWS[0]]))
    for line, (sample, cause) in enumerate(zip(bad, rows, strict=True), 1):
        assert (sample.kind, sample.origin) == ("bad_row", f"s.jsonl, line {line}") and cause in sample.fault
    assert (good.kind, good.id, again.kind, again.id) == ("sample", "1", "sample", "1#2")


def test_turns_that_share_an_id_stay_in_their_episode(tmp_path):
    rows = [ROWS[0] | {"episode": "e", "turn": turn} for turn in (1, 2)]
    assert [(s.id, s.episode) for s in read(write_rows(tmp_path / "s.jsonl", rows))] == [("1", "e"), ("1#2", "e")]


def test_an_id_with_turns_names_an_episode_and_a_repeated_turn_begins_another(tmp_path):
    rows = [ROWS[0] | {"turn": turn} for turn in (1, 2, 1, 1, 2, 3)]
    assert [s.episode for s in read(write_rows(tmp_path / "s.jsonl", rows))] == ["1", "1", "1#2", "1#3", "1#3", "1#3"]
    talks = [{"id": "t", "task": "gelu", "messages": [{"role": "assistant", "content": "x"}] * n} for n in (1, 3)]
    found = read(write_rows(tmp_path / "t.jsonl", talks), turns="all")
    assert [s.episode for s in found] == ["t", "t#2", "t#2", "t#2"] and len({s.id for s in found}) == 4


def test_damage_in_a_csv_or_a_gzip_file_is_a_row(tmp_path):
    (tmp_path / "s.csv").write_text('id,task,completion\na,gelu,x,y\nb,gelu,"x"y\nc,gelu\nd,gelu,x\n')
    assert [(s.origin[-1], s.fault[:16]) for s in read(tmp_path / "s.csv")] == [
        ("2", "the row has 4 ce"),
        ("3", "the row is not v"),
        ("4", "the row has no c"),
        ("5", ""),
    ]
    many = "".join(json.dumps(ROWS[0] | {"id": n}) + "\n" for n in range(3000))
    (tmp_path / "s.gz").write_bytes(gzip.compress(many.encode())[:-500])
    *whole, cut = read(tmp_path / "s.gz")
    assert len(whole) > 2000 and "the rest of the file cannot be read" in cut.fault


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no rows"),
        (b'{"task": "gelu", "response": "x"}\n' * 2, "among: task, response. Name one with --column completion=NAME"),
        (b"a,b\n1,2\n", "no header with a known column"),
        (b"task,completion,Task\n", "column task twice"),
        (b"PAR1 and no more", "cannot be read"),
        (b"PK\3\4", "workbook"),
    ],
)
def test_a_file_with_nothing_to_score_is_refused(content, message, tmp_path):
    (tmp_path / "samples").write_bytes(content)
    with pytest.raises(RunError, match=message):
        read(tmp_path / "samples")


def test_other_columns_can_be_mapped(tmp_path):
    path = write_rows(tmp_path / "s.jsonl", [{"Op Name": "gelu", "out": {"text": "x"}, "completion": "not this"}])
    (sample,) = read(path, columns={"task": "op name", "completion": "out.text"}, model="m")
    assert (sample.id, sample.model, sample.task, sample.completion) == ("row-1", "m", "gelu", "x")


def test_dr_kernel_layouts(tmp_path):
    messages = [{"role": role, "content": f"{role} {n}"} for n in (1, 2, 3) for role in ("user", "assistant")]
    row = {"messages": messages, "uuid": 7, "original_python_code": RELU, "entry_point": "Model", "best_round": 2}
    (path := tmp_path / "cold.parquet").write_bytes(as_parquet([row]))
    assert [(s.id, s.completion, s.reference) for s in read(path)] == [("7", "assistant 3", RELU)]
    assert [s.completion for s in read(path, turns="best")] == ["assistant 2"]
    assert [(s.episode, s.turn, s.completion[-1]) for s in read(path, turns="all")] == [
        ("7", n, str(n)) for n in (1, 2, 3)
    ]
    path.write_bytes(as_parquet([row | {"best_round": 0}]))
    assert "numbered 1 to 3" in read(path, turns="best")[0].fault

    rollouts = {"reward_model": {"ground_truth": RELU}, "extra_info": {"uuid": "u"}, "responses": ["a", "b"]}
    path.write_bytes(as_parquet([rollouts]))
    assert [(s.id, s.completion, s.reference) for s in read(path)] == [("u/0", "a", RELU), ("u/1", "b", RELU)]


def test_kernelbook_names_its_classes(tmp_path):
    row = {
        "python_code": RELU.replace("class Model", "class Gate"),
        "triton_code": elementwise().replace("ModelNew", "GateNew"),
        "entry_point": "Gate",
    }
    ((sample, found),) = Inputs([write_rows(tmp_path / "book.jsonl", [row])])
    assert found.source.endswith("Model = Gate\n")
    assert extract(as_candidate(sample.completion, sample.entry_point)).source.endswith("ModelNew = GateNew\n")


@pytest.mark.parametrize(
    ("files", "owed"),
    [
        ({}, {(1, 0), (2, 0), (3, 0)}),
        ({"generation_config.yaml": "num_samples: 2\nsubset: !!python/tuple\n- 1\n- 1"}, {(1, 0), (1, 1)}),
        ({"generation_config.yaml": "problem_ids: [1, 3]\nsubset: [null, null]"}, {(1, 0), (3, 0)}),
        *(
            ({"config.yaml": "subset: (1, 1)", "eval_results.json": results}, {(1, 0), (1, 1), (2, 0), (2, 1)})
            for results in ('{"2": {"sample_id": 1}}', '{"2": [{"sample_id": 1}]}', '{"2_1": {}}')
        ),
    ],
)
def test_a_kernelbench_run_owes_the_samples_that_left_no_file(files, owed, tmp_path):
    for folder in ("kb/level1", "run"):
        (tmp_path / folder).mkdir(parents=True)
    for number in (1, 2, 3):
        (tmp_path / f"kb/level1/{number}_Op.py").write_text(RELU)
    for name, text in (files | {"level_1_problem_1_sample_0_kernel.py": "code"}).items():
        (tmp_path / "run" / name).write_text(text)
    first, *rest = samples = read(tmp_path / "run", tasks=tmp_path / "kb")
    assert {sample.id for sample in samples} == {f"level_1_problem_{p}_sample_{s}" for p, s in owed}
    assert (first.task, first.completion, first.model) == ("level1/1_Op.py", "code", "run")
    assert {sample.kind for sample in rest} == {"missing"}
    with pytest.raises(RunError, match="--tasks"):
        read(tmp_path / "run")
