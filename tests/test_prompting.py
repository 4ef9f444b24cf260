import ast
import json

import pytest
from sources import RELU, problem

from kernel_contract import KernelContractEnv, list_tasks
from kernel_contract.env.prompting import Prompting
from kernel_contract.tasks.catalog import read_task
from kernel_contract.tasks.declared import declared, without_split

TEMPLATE = "Écris un noyau pour:\n{{ source }}\n{{ contract }}\n"
BRACES = problem("x.relu()", top="rows, cols = 8, 512  # {{ contract }} {inputs}")


def test_a_template_a_system_prompt_and_examples(verifier, relu, write):
    own = {"prompt_template": TEMPLATE, "system_prompt": "Be brief.", "examples": [(relu, "one"), (BRACES, "two")]}
    text, info = KernelContractEnv([write(BRACES)], verifier=verifier, **own).reset()
    system, asked, answered, prompt = info["messages"]
    assert (system, answered) == ({"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "one"})
    assert asked["content"].startswith(f"Écris un noyau pour:\n{RELU.strip()}\n- It matches")
    assert BRACES.strip() in prompt["content"] and text.startswith("Be brief.") and text.endswith(prompt["content"])


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r\n")]
)
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    (tmp_path / "relu.py").write_text(RELU)
    row = {"task": "relu.py", "completion": "voilà\n"}
    texts = {"t.j2": TEMPLATE, "s.txt": "Sé breve.\n", "e.jsonl": f"{json.dumps(row, ensure_ascii=False)}\n\n"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding, newline=newline)
    assert (
        Prompting(*(tmp_path / n for n in texts)).custom == Prompting(TEMPLATE, "Sé breve.", [(RELU, "voilà\n")]).custom
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_template": "{{ source }} {{ split }}"}, "uses split; it may use default"),
        ({"prompt_template": "\n{{ source "}, "malformed on line 2"),
        ({"prompt_template": "missing.j2"}, "is no file, or shows no task"),
        ({"examples": "missing.jsonl"}, "missing.jsonl cannot be read"),
        ({"examples": [{"task": "gelu"}]}, "example 1 is malformed: completion"),
        ({"examples": [("gelu", "a"), ("gellu", "b")]}, "example 2: .*gellu"),
    ],
)
def test_a_bad_part_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        Prompting(**options)


def test_no_prompt_shows_a_split(verifier):
    odd = ['contract = dict(family="é", split="test")', "contract = {\n  'split': 'gold',  # held out\n  'level': 2\n}"]
    for source in (*odd, *(read_task(task.id)[1] for task in list_tasks(split=["train", "test", "gold"]))):
        before, after = (declared(ast.parse(text)) for text in (source, without_split(source)))
        assert after == before._replace(split="train")
        assert not any(word in without_split(source) for word in ('"split"', "split=", "held out", "gold"))
    assert '"split"' not in KernelContractEnv(["argmax"], verifier=verifier).reset()[0]
