"""A callable does the same where it is sent as where it was written."""

import importlib
import linecache
import sys
from types import ModuleType

import pytest
import torch

from kernel_contract.functions.excerpt import ship
from kernel_contract.tasks import examples


def rebuilt(shipment, folder):
    """As the judge gets it."""
    for name, data in shipment.files.items():
        (folder / examples.CODE / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / examples.CODE / name).write_bytes(data)
    return examples.excerpt(str(folder))._make()


CELL = """
import collections, dataclasses, functools, math, typing, unittest, torch
OFFSETS = {"a": torch.tensor(3.0), "b": math.inf}

def doubled(function):
    @functools.wraps(function)
    def wrapper(x):
        return 2 * function(x)
    return wrapper

def even(n): return n == 0 or odd(n - 1)
def odd(n): return n != 0 and even(n - 1)

class Tools:
    @staticmethod
    def shift(x: torch.Tensor, by=OFFSETS["a"], *, most=math.inf):
        return min(x + by, most)

@doubled
def wrapped(x):
    return Tools.shift(x) * even(4)

first, second = (lambda x: x + 1), (lambda x: (lambda y: x * y)(5))
looped = [lambda x, k=k: x - k for k in (1, 7)][1]
static, bound = Tools.shift, functools.partial(Tools.shift, by=10)

def make(factor):
    def scaled(x):
        return x * factor
    return scaled

def counting(calls):
    def counted(x):
        nonlocal calls
        calls = min(calls, 3)
        return x * calls
    return counted

counter = counting(9)
twice, thrice = make(2), make(3)
closures = lambda x: twice(x) - 7 * thrice(x)

REGISTRY = {}
def register(function):
    assert function.__name__ not in REGISTRY
    return REGISTRY.setdefault(function.__name__, function)

@register
def registered(x):
    return x + len(REGISTRY)

def unnamed_wrapper(function):
    return lambda x: 3 * function(x)

@unnamed_wrapper
def tripled(x):
    return x + 1

@dataclasses.dataclass
class Config:
    gain: float = 2.0

class Tile(typing.NamedTuple):
    rows: int

Pair = collections.namedtuple("Pair", "a b", defaults=[4])
CONFIG, TILE = Config(5.0), Tile(7)
records = lambda x: x * CONFIG.gain + TILE.rows * Pair(1).b

class Scale:
    by = 2
    def __call__(self, x):
        return x * self.by + self.shift() + late.offset
    def shift(self):
        return 0

def late(x):
    return Scale()(x)

Scale.by, Scale.shift, late.offset = 11, lambda self: 100, 1000

@torch.library.custom_op("sending_test::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2

by_namespace, overload = (lambda x: torch.ops.sending_test.halve(x)), torch.ops.sending_test.halve.default

class Checks(unittest.TestCase):
    def helper(self, x):
        return x * self.gain
    def test_it(self):
        self.gain, self.unused = 6, (x for x in ())
        return (lambda x: self.helper(x) + 1), self.helper

in_a_test, a_tests_method = Checks("test_it").test_it()
"""


NAMES = """wrapped first second looped static bound counter closures registered tripled records late
by_namespace overload in_a_test a_tests_method"""


@pytest.mark.parametrize("name", NAMES.split())
def test_a_notebooks_function_does_the_same_in_another_module(name, tmp_path, monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell>", (len(CELL), None, CELL.splitlines(keepends=True), "<cell>"))
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    exec(compile(CELL, "<cell>", "exec"), cell := vars(main))
    expected, shipment = cell[name](torch.tensor(2.0)), ship(cell[name], with_kernels=False)
    torch.library.custom_op("sending_test::halve", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor")
    assert rebuilt(shipment, tmp_path)(torch.tensor(2.0)) == expected


PACKAGE = """
import os, types
from . import config

HERE, ready, table = os.path.dirname(__file__), False, None
OPTIONS = {"fast": False}

class Tile:
    rows = 1
    def __init__(self):
        self.columns = 2

TILE = Tile()

def step():
    return "own"

def other():
    return "other"

TABLE, KEY = {"step": step}, "SENDING_TEST_MODE"
FLAGS = types.SimpleNamespace(columns=1)

def state():
    global ready, table
    if not ready:
        ready, table = True, iter("x")
    assert table and HERE == os.path.dirname(__file__)
    assert (TABLE["step"](), FLAGS.columns) == ("other", 9)
    return config.BLOCK, OPTIONS["fast"], Tile.rows, TILE.columns, step(), os.environ.get(KEY)
"""


@pytest.mark.parametrize("stand_in", ["other", None])
def test_what_was_set_in_a_package_after_its_import_goes_too(tmp_path, monkeypatch, stand_in):
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned" / "__init__.py").write_text(PACKAGE)
    (tmp_path / "tuned" / "config.py").write_text("BLOCK = 128")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SENDING_TEST_MODE", "loose")
    for name in ("tuned", "tuned.config"):
        sys.modules.pop(name, None)
    tuned = importlib.import_module("tuned")
    tuned.config.BLOCK, tuned.OPTIONS["fast"], tuned.Tile.rows, tuned.TILE.columns = 64, True, 3, 4
    tuned.TABLE["step"], tuned.FLAGS.columns = tuned.other, 9
    tuned.step = getattr(tuned, stand_in) if stand_in else lambda: "other"
    expected, shipment = tuned.state(), ship(tuned.state, with_kernels=False)
    monkeypatch.delenv("SENDING_TEST_MODE")
    assert rebuilt(shipment, tmp_path / "sent")() == expected == (64, True, 3, 4, "other", "loose")
