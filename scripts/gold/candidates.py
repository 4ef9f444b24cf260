"""Judge gdn_ref as an ordinary candidate on the gold tasks and their variants, whole and with seeded faults.

A runner cannot read the package, so its modules are joined into one file.
"""

import argparse
import ast
from graphlib import TopologicalSorter
from itertools import product
from pathlib import Path

import torch
from variants import VARIANTS

from kernel_contract import Verifier, gdn_ref
from kernel_contract.verifier.parallel import in_order

CLASSES = {
    "gdn2_backward": "Gdn2",
    "gated_delta_rule_backward": "GatedDeltaRule",
    "grouped_delta_rule_backward": "GatedDeltaRule",
    "packed_delta_rule_backward": "PackedDeltaRule",
}
FAULTS = {
    "history_cut_off": ("state *= fade[None, :]", "state *= fade[None, :] * (n % 16 != 15)"),
    "gradient_history_cut_off": ("dstate = dstate * fade[None, :]", "dstate = dstate * fade[None, :] * (n % 16 != 15)"),
    "narrow_state": ("state += change", "state = (state + change).to(tl.bfloat16).to(tl.float32)"),
    "missing_dg_term": ("of_fade + tl.sum(to_end, 0)", "tl.sum(to_end, 0)"),
    "last_chunk_skipped": ("chunks = tl.cdiv(count, CHUNK)", "chunks = tl.maximum(count // CHUNK, 1)"),
    "inverse_not_differentiated": ("tl.where(s < t, -da, 0.0)", "tl.where(s < t, 0 * da, 0.0)"),
    "inverse_cut_short": ("range(1, TOP_LEVEL + 1)", "range(1, TOP_LEVEL)"),
    "final_state_gradient_ignored": ("if dout is None else dout, dfinal))", "if dout is None else dout, None))"),
    "normalisation_not_differentiated": ("dx - y * tl.sum(y * dx, 1)[:, None]", "dx"),
    "decay_clamped": ("tl.where(g < -104, -104.0, g)", "tl.where(g < -5, -5.0, g)"),
}


def as_candidate(task: str, fault: str | None = None, *, gluon: bool = True) -> str:
    """The faults are in the Triton kernels, so with one those run in place of the Gluon ones."""
    bodies, needs, folder = {}, {}, Path(gdn_ref.__file__).parent
    for path in sorted(folder.rglob("[!_]*.py")):
        name, nodes = ".".join(path.relative_to(folder).with_suffix("").parts), ast.parse(path.read_text()).body
        ours = {n: n.module for n in nodes if isinstance(n, ast.ImportFrom) and n.module and "gdn_ref" in n.module}
        needs[name] = [module.partition("gdn_ref.")[2] for module in ours.values()]
        bodies[name] = "\n".join(ast.unparse(node) for node in nodes if node not in ours)
    order = list(TopologicalSorter(needs).static_order())
    source = "\n".join(bodies[name] for name in order)
    if fault:
        old, new = FAULTS[fault]
        if (sites := sum(bodies[name].count(old) for name in order if not name.startswith("hopper."))) != 1:
            raise ValueError(f"the fault {fault} has {sites} sites, and needs one")
        source = source.replace(old, new)
    if fault or not gluon:
        source += "\ndef runs_gluon(device):\n    return False"
    return source + (VARIANTS[task].model if task in VARIANTS else f"\nModelNew = {CLASSES[task]}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*CLASSES, *VARIANTS, *FAULTS], help="tasks, variants and faults")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--untimed", action="store_true")
    options = parser.parse_args()
    on_gpu = options.device != "cpu" and torch.cuda.is_available()  # The CPU path cannot interpret Gluon.
    work = {task: (task, None) for task in CLASSES | VARIANTS} | {fault: ("gdn2_backward", fault) for fault in FAULTS}

    def judge(job: tuple[int, str]) -> bool:
        seed, name = job
        task, fault = work[name]
        problem = VARIANTS[task].problem if task in VARIANTS else task
        verdict = verifier.verify(problem, as_candidate(task, fault, gluon=on_gpu), seed=seed)
        passed = sum(gate.status == "pass" for gate in verdict.gates.values())
        figures = f"{passed} gates pass, speedup {verdict.speedup}, {verdict.seconds:.0f} s"
        lines = [f"{name}, seed {seed}: {verdict.outcome}, {figures}"]
        lines += [] if verdict.failures or not verdict.reason else [f"  {verdict.reason}"]
        print(
            *lines, *(f"  {gate}: {result.reason}" for gate, result in verdict.failures.items()), sep="\n", flush=True
        )
        return verdict.outcome in (("wrong", "violation") if fault else ("pass",))

    with Verifier(device=options.device, jobs=options.jobs, baseline="none" if options.untimed else "best") as verifier:
        misjudged = list(in_order(judge, product(options.seeds, options.only or work), verifier.jobs)).count(False)
    raise SystemExit(f"{misjudged} are misjudged" if misjudged else 0)


if __name__ == "__main__":
    main()
