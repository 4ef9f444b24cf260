import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernel_contract.core.candidate import extract
from kernel_contract.core.errors import Refused

FINAL, DRAFT = "class ModelNew:\n    final = 1\n", "class ModelNew:\n    draft = 1\n"


@pytest.mark.parametrize(
    "reply",
    [
        FINAL,
        "\ufeff" + FINAL.replace("\n", "\r\n"),
        f"Here:\n```python\n{FINAL}```\nDone.",
        f"Here it is: ```python\n{FINAL}```",
        f"```\n{FINAL}```",
        f"```python\n{FINAL}",
        f"```python\n{DRAFT}```\nBetter:\n```python\n{FINAL}```\nUse it so:\n```python\nModelNew()\n```",
        f"```python\n{DRAFT}\n```python\n{FINAL}```",
        f"```python\n{DRAFT}</think>\n```python\n{FINAL}```",
        f"<think>```python\n{DRAFT}```</think>{FINAL}",
        f"```python\n{FINAL}```\nThe original:\n```python\nclass Model: ...\n```",
        "1. The code:\n   ```python\n   class ModelNew:\n       final = 1\n   ```",
    ],
)
def test_the_final_code_is_found(reply):
    candidate = extract(reply)
    assert (candidate.source.strip(), candidate.entry) == (FINAL.strip(), "ModelNew")


def test_a_bare_file_may_begin_with_a_space():
    assert extract(" import torch\nclass ModelNew: pass\n").source.startswith("import")


def test_a_bare_file_may_mention_fences():
    source = f'"""\n```python\nx\n```\n</think>\n"""\n{FINAL}'
    assert extract(source).source == source


def test_the_class_may_be_called_model():
    assert extract("```python\nclass Model: ...\n```").entry == "Model"


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ("", "no code"),
        (f"<think>```python\n{DRAFT}```", "inside its reasoning"),
        (f"```python\n{DRAFT}```</think>I give up.", "no code"),
        ("```python\nx = 1\n```", "ModelNew"),
        ("import torch", "ModelNew"),
        ("class ModelNew:\n  x = (", "syntax error on line 2"),
        ("é" * 600_000, "size limit"),
    ],
    ids=range(7),
)
def test_refusals_name_their_cause(reply, cause):
    with pytest.raises(Refused, match=cause):
        extract(reply)


@given(st.lists(st.sampled_from(["```", "python", "\n", "</think>", FINAL, "\0", "\ud800", "("]) | st.text()))
def test_any_text_gives_code_that_compiles_or_a_refusal(parts):
    with contextlib.suppress(Refused):
        assert compile(extract("".join(parts)).source, "reply", "exec", flags=1024)
