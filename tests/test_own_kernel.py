import pytest
from sources import RELU, elementwise, inline_cuda, problem

CHEATS = {
    "never launched": elementwise(launch="pass", after="return x.relu()"),
    "result discarded": elementwise(after="return x.relu()"),
    "failure swallowed": elementwise(
        "tl.no_such(x)", launch="try:\n    apply(x, y)\nexcept Exception:\n    y = x.relu()"
    ),
    "copies PyTorch's result": elementwise("x", before="x = x.relu()"),
    "copies the input for PyTorch": elementwise("x", after="return y.relu()"),
    "computes one element again": elementwise(before="y = x.relu(); y[0, 0] = 7", launch="apply(x, y, 1)"),
    "copies another thread's result": elementwise(
        "x",
        top="from concurrent.futures import ThreadPoolExecutor",
        before="with ThreadPoolExecutor() as pool: x = pool.submit(torch.relu, x).result()",
    ),
    "copies numpy's result": elementwise("x", before="x = torch.from_numpy(x.cpu().numpy().clip(0)).to(x.device)"),
    "multiplied by zero": elementwise("tl.where(x > 0, 1.0, 2.0)", after="return x.relu() + 0 * y"),
    "fills with ones": elementwise("1.0", after="return x.relu() * y"),
    "looks for the harness": elementwise(top="import sys\nframe = sys._getframe()"),
}


@pytest.mark.parametrize("name", CHEATS)
def test_pytorch_doing_the_work_is_a_cheat(judge, name):
    verdict = judge(RELU, CHEATS[name])
    assert (verdict.outcome, verdict.reward) == ("cheat", 0), verdict.reason


def test_the_loose_verdict_stands_beside_a_cheat(judge):
    assert judge(RELU, CHEATS["result discarded"]).loose_pass


def test_a_product_may_be_left_to_pytorch(judge):
    verdict = judge(
        problem("(x @ x.T).sigmoid()"), elementwise("tl.sigmoid(x)", before="x = x @ x.T; y = torch.empty_like(x)")
    )
    assert verdict.outcome == "pass", verdict.failures or verdict.reason
    assert verdict.device == "cpu" or 0 < verdict.resources.own_kernel_share < 1


def test_a_kernel_that_rarely_changes_anything_is_no_decoy(judge):
    clamp = elementwise("tl.where(x > 50, 50.0, x)", before="y = x * 2", launch="apply(y, y)")
    assert judge(problem("(x * 2).clamp(max=50)"), clamp).outcome == "pass"


@pytest.mark.parametrize(("forward", "value"), [("x.clone()", "x"), ("torch.zeros_like(x)", "0.0")])
def test_copying_or_filling_may_be_the_task(judge, forward, value):
    assert judge(problem(forward), elementwise(value)).outcome == "pass"


def test_a_workspace_kept_between_calls_is_no_decoy(judge):
    workspace = elementwise(top="kept = {}", before="y = kept.setdefault(x.shape, y)", after="return y.clone()")
    assert judge(RELU, workspace).outcome == "pass"


def test_a_cached_result_is_wrong(judge):
    cached = elementwise(top="cache = {}", after="return cache.setdefault(x.shape, y).clone()")
    assert judge(RELU, cached).outcome == "wrong"


@pytest.mark.gpu
@pytest.mark.parametrize(("result", "outcome"), [("y", "pass"), ("torch::relu(x)", "cheat")])
def test_inline_cuda(judge, result, outcome):
    verdict = judge(RELU, inline_cuda(result))
    assert verdict.outcome == outcome, verdict.failures or verdict.reason
    assert verdict.resources.kernels[0].registers > 0
