import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from sources import RELU, elementwise

from kernel_contract import KernelContractEnv, RemoteVerifier, Reward, Verifier
from kernel_contract.verifier.member import Member

uvicorn = pytest.importorskip("uvicorn")
TOKEN, WRONG = "0123456789abcdef", elementwise("x")


@contextmanager
def serving(token=None, queue=4):
    from kernel_contract.serving.app import create_app
    from kernel_contract.serving.work import Work

    app = create_app(Verifier(), Work(2, queue), token=token, most_bytes=100_000)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=120) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def batch(*replies):
    return {"samples": [{"reference": RELU, "completion": reply, "id": str(n)} for n, reply in enumerate(replies)]}


def test_the_client_stands_in_for_a_verifier(borrowed, verifier, relu):
    with serving(TOKEN) as http, RemoteVerifier(str(http.base_url), token=TOKEN) as remote:
        ours, theirs = (
            each.verify(relu, WRONG, seed=1, id="a") for each in (verifier, pickle.loads(pickle.dumps(remote)))
        )
        assert theirs == ours.model_copy(update={"seconds": theirs.seconds, "queue_seconds": theirs.queue_seconds})
        local, distant = (KernelContractEnv(relu, verifier=each) for each in (verifier, remote))
        assert local.reset(seed=0) == distant.reset(seed=0) and local.step(WRONG)[:4] == distant.step(WRONG)[:4]
        assert RemoteVerifier(str(http.base_url), token=TOKEN, reward=Reward(error=-1)).verify(relu, "").reward == -1
        assert "answered 401" in RemoteVerifier(str(http.base_url), token="other").verify(relu, WRONG).reason
        metrics = http.get("/metrics", auth=("", TOKEN)).text
        assert (
            'kcontract_gate_failures_total{gate="CMP-01"} 2.0' in metrics and 'refused_total{status="401"} 1' in metrics
        )
        assert http.get("/health").json()["status"] == "healthy"
    gone = RemoteVerifier(str(http.base_url), patience=0.2).verify(relu, WRONG)
    assert gone.reward is None and "cannot be reached" in gone.reason


def test_a_client_chooses_gates_and_a_reward_and_its_groups_share_a_seed(borrowed, monkeypatch, relu):
    seeds, run = [], borrowed.run
    monkeypatch.setattr(borrowed, "run", lambda job: seeds.append(getattr(job, "seed", None)) or run(job))
    with serving(queue=200) as http:
        remote = RemoteVerifier(str(http.base_url), gates=["RES-02"], reward=lambda verdict: len(verdict.failures) - 3)
        verdict = remote.verify(relu, elementwise("tl.maximum(x, 0.0)"))
        assert (verdict.outcome, verdict.reward, verdict.gates["EXC-01"].status) == ("pass", -3, "not_applicable")
        assert "NaN" not in KernelContractEnv([relu], verifier=remote).reset()[0]
        assert "unknown gates" in http.post("/v1/verify", json=batch("") | {"gates": ["own.py:Gate"]}).text

        seeds.clear()
        for n in range(70):
            http.post("/evaluate", json={"task_id": str(n), "reference_code": RELU, "kernel_code": f"No. {n}"})
        while http.get("/health").json()["queue"]:
            time.sleep(0.05)
        assert seeds == [http.post("/v1/seed", json={"reference": RELU}).json()["seed"]] * 70
        monkeypatch.setattr("kernel_contract.verifier.desk.seeds.group_seed", lambda source: threading.get_ident())
        assert remote.desk.group_seed(relu) != threading.get_ident()


def test_a_released_client_gets_only_the_fields_that_it_knows(borrowed):
    with serving() as http:
        old, new = (http.post(f"/v1/brief{query}", json={"reference": RELU}).json() for query in ("", "?version=2"))
    assert new.keys() - old.keys() == {"allowed_ops"}


def test_bad_requests_are_refused_before_anything_is_judged(borrowed):
    json = {"Content-Type": "application/json"}
    with serving() as http:
        for status, message, request in [
            (413, "100,000 bytes", {"json": batch("x" * 200_000)}),
            (413, "100,000 bytes", {"content": iter([b" " * 60_000] * 3), "headers": json}),
            (413, "the queue holds 4", {"json": batch(*"abcde")}),
            (422, "JSON", {"content": b'{"samples": [', "headers": json}),
            (422, "samples.0.completion", {"json": {"samples": [{"task": "gelu"}]}}),
            (422, "reads no paths", {"json": {"samples": [{"task": __file__, "completion": ""}]}}),
            (415, "application/json", {"content": b"{}"}),
            (403, "web page", {"json": batch("a"), "headers": {"Origin": "http://example.test"}}),
            (403, "loopback", {"json": batch("a"), "headers": {"Host": "example.test"}}),
        ]:
            response = http.post("/v1/verify", **request)
            assert response.status_code == status and message in response.json()["detail"], response.text
    assert not borrowed.judged


def test_the_samples_of_a_client_that_has_gone_are_dropped(borrowed, monkeypatch):
    go, begun, run = threading.Event(), [], Member.run
    with serving(queue=8) as http:
        monkeypatch.setattr(
            Member, "run", lambda member, job: begun.append(job.reply) or (go.wait() and run(member, job))
        )
        with pytest.raises(httpx.TimeoutException):
            http.post("/v1/verify", json=batch(*"abcdef"), timeout=0.5)
        deadline = time.monotonic() + 10
        while (held := http.get("/health").json()["queue"]) > 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        go.set()
        assert http.post("/v1/verify", json=batch("wanted")).json()["verdicts"][0]["outcome"] == "error"
    assert held == 2 and begun[1:] == ["wanted"]


def test_a_full_queue_answers_429_and_the_client_waits(borrowed, relu, monkeypatch):
    go, call = threading.Event(), borrowed.run
    with serving(queue=3) as http, ThreadPoolExecutor(2) as threads:
        monkeypatch.setattr(borrowed, "run", lambda *arguments: go.wait() and call(*arguments))
        first = threads.submit(http.post, "/v1/verify", json=batch("a", WRONG, "c"))
        while http.get("/health").json()["queue"] < 3:
            time.sleep(0.01)
        late = threads.submit(RemoteVerifier(str(http.base_url), patience=0).verify, relu, "d")
        while 'status="429"' not in http.get("/metrics").text:
            time.sleep(0.01)
        go.set()
        found = [
            (verdict["id"], verdict["outcome"], verdict["schema"]) for verdict in first.result().json()["verdicts"]
        ]
        assert found == [("0", "error", 1), ("1", "wrong", 1), ("2", "error", 1)] and late.result().outcome == "error"


def test_kernelgyms_call_sequence(borrowed):
    def evaluate(id, kernel, reference=RELU, **more):
        body = {"task_id": id, "reference_code": reference, "kernel_code": kernel, "backend": "triton", "timeout": 9}
        assert [http.post("/evaluate", json=body | more).status_code for _ in range(2)] == [200, 200]
        while (status := http.get(f"/status/{id}").json())["status"] in ("pending", "processing"):
            time.sleep(0.02)
        return http.get(f"/results/{id}").json() if status["status"] == "completed" else status

    with serving() as http:
        right = evaluate(
            "a", elementwise().replace("ModelNew", "OpNew"), RELU.replace("class Model", "class Op"), entry_point="Op"
        )
        assert [right[name] for name in ("compiled", "correctness", "decoy_kernel")] == [True, True, False]
        coverage = right["metadata"]
        assert coverage["num_custom_kernels"] == coverage["num_total_kernels"] == 1
        assert coverage["custom_kernel_cuda_time_in_profiling_us"] == coverage["total_kernel_run_time_in_profiling_us"]
        assert coverage["total_kernel_run_time_in_profiling_us"] > 0
        decoy = evaluate("b", RELU.replace("class Model", "class ModelNew"), is_valid=None)
        assert (decoy["correctness"], decoy["decoy_kernel"], len(borrowed.judged)) == (False, True, 2)
        assert evaluate("c", WRONG, "import absent\n")["error_message"].startswith("unscored")
        assert (
            http.post("/evaluate", json={"task_id": "a", "reference_code": "x", "kernel_code": ""}).status_code == 409
        )
        assert http.get("/status/unknown").status_code == 404


def test_it_needs_a_token_beyond_loopback(kcontract):
    assert "needs a token" in kcontract("serve", "--host", "0.0.0.0", status=2).stderr


def test_a_signal_lets_work_finish_and_leaves_nothing(tmp_path):
    command = [sys.executable, "-m", "kernel_contract", "serve", "--port", "0", "--jobs", "1"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as server:
        try:
            with (
                httpx.Client(base_url=server.stdout.readline().split()[-1], timeout=120) as http,
                ThreadPoolExecutor() as threads,
            ):
                slow = threads.submit(
                    http.post, "/v1/verify", json=batch(elementwise("x", top="import time; time.sleep(1)"))
                )
                while not http.get("/health").json()["queue"]:
                    time.sleep(0.01)
                server.send_signal(signal.SIGTERM)
                while http.get("/health").status_code != 503:
                    time.sleep(0.01)
                assert http.post("/v1/verify", json=batch("late")).status_code == 503
                assert slow.result().json()["verdicts"][0]["outcome"] == "wrong"
            assert server.wait(60) == 0 and not list(tmp_path.glob("kcontract-*"))
        finally:
            server.kill()
