"""Fit a task's plan to one candidate: to the kernels that it runs, and the numbers in its source."""

from contextlib import suppress
from dataclasses import replace

from kernel_contract.core.candidate import Candidate
from kernel_contract.core.landmarks import read_landmarks
from kernel_contract.core.observation import Observation
from kernel_contract.core.plan import Plan
from kernel_contract.core.probe import Probe, Shape
from kernel_contract.judge.bounds import INDEXING
from kernel_contract.judge.crashes import TooLargeToInterpret
from kernel_contract.judge.observer import Observer
from kernel_contract.judge.oracle import Dropped, Oracle, Vacuous
from kernel_contract.judge.reference import FP64_LIMIT
from kernel_contract.tasks import resizing
from kernel_contract.tasks.task import Task

# The interpreter takes milliseconds per program, whatever the block size.
FULL_PROGRAMS, SCALED_PROGRAMS, _BATTERY_PROGRAMS = 2048, 64, 32
_WORTH_ANOTHER_TRY = 1 << 25  # Elements.


def plan_for_task(observer: Observer, oracle: Oracle, own: Observation, notes: list[str]) -> Plan:
    """`own` is the call on the task's own inputs."""
    task, full = oracle.task, own.probe.shape
    elements = task.shapes.elements(full) or 0
    budget = task.battery
    if not task.on_gpu:
        affordable = elements * _BATTERY_PROGRAMS // max(own.conduct.programs, 1)
        budget = min(budget, 1 << max(affordable, 64).bit_length())
    with task.off_device():
        plan = task.plan(full, budget)
    if elements > FP64_LIMIT:
        notes.append("at full size the oracle runs in fp32 without TF32, to fit in memory")
    if not task.training:
        notes.append("both models run in eval mode, because the reference is random in training mode")
    if not _stands_in(observer, plan.battery, own) and plan.battery != plan.full:
        # Most such kernels fix a width, and take any batch.
        first = next(iter(task.shapes.sizes), None)
        fewer = task.shapes.within(budget, only=first) if elements > _WORTH_ANOTHER_TRY and not full else full
        places = {
            _listed_near(task, budget, full): "at a smaller shape that the task lists",
            fewer: f"with only {first} reduced",
            full: "at full size",
        }
        battery = next((shape for shape in places if shape != full and _stands_in(observer, shape, own)), full)
        where = places[battery]
        notes.append(f"all gates ran {where}: at the reduced size, one of the models fails or other kernels run")
        plan = replace(plan, battery=battery, guided=(plan.battery,))
    return replace(plan, seed=oracle.derive("plan"))


def plan_for(
    observer: Observer, oracle: Oracle, candidate: Candidate, own: Observation, notes: list[str], *, gradients: bool
) -> Plan:
    """Without `gradients`, only a backward that is timed is called."""
    task, plan = oracle.task, plan_for_task(observer, oracle, own, notes)
    plan = replace(plan, backward=plan.backward and (gradients or task.training_step))
    if task.inputs.has_fixed_integers or task.study.operators & INDEXING:
        shapes = (plan.small, plan.odd, plan.ones, *plan.longer)
        small, odd, ones, *longer = (_within_ties(oracle, shape, plan) for shape in shapes)
        plan = replace(plan, small=small, odd=odd, ones=ones, longer=tuple(dict.fromkeys(longer)))
    conducts = [own.conduct]
    if plan.backward:  # Its kernels have configs and grids of their own.
        conducts.append(observer.observe(Probe(plan.battery, backward="once", parameters=plan.changed)).conduct)
    with task.off_device():
        plan = task.guide(plan, read_landmarks(candidate.text), own.conduct.grid_height)
    if not task.on_gpu:
        plan = replace(plan, longer=_interpretable(observer, task, plan.longer, plan))
    tried = (*plan.longer, *plan.vast)
    for name, size in resizing.short_of_reach(task.shapes, plan.full, tried).items():
        notes.append(f"CMP-03: {name} goes no higher than {size:,}: more is refused, or does not fit")
    return replace(plan, configs=max(conduct.configs for conduct in conducts))


def _within_ties(oracle: Oracle, shape: Shape, plan: Plan) -> Shape:
    """If the reference fails there, as when a cache is shorter than what is put in it, the sizes go one at a time."""

    def accepts(shape: Shape) -> bool:
        try:
            oracle.case(Probe(shape, parameters=plan.changed))
        except Dropped as reason:
            return isinstance(reason, Vacuous)
        return True

    shapes, found = oracle.task.shapes, plan.battery
    most = max(shapes.elements(found) or 0, resizing.REACH * oracle.task.battery)
    if (shapes.elements(shape) or 0) > most or accepts(shape):  # A larger one waits for its room.
        return shape
    for name, size in shapes.values(shape).items():
        tried = shapes.change(found, name, [size], most)
        found = tried if accepts(tried) else found
    return found


def _listed_near(task: Task, budget: int, full: Shape) -> Shape:
    """Among the shapes that it is for, the smallest that fills the budget. `full` if there is no smaller one."""
    elements = {shape: task.shapes.elements(shape) or 0 for shape in (full, *task.affordable)}
    return min((shape for shape in elements if elements[shape] >= budget), key=elements.__getitem__, default=full)


def _stands_in(observer: Observer, shape: Shape, own: Observation) -> bool:
    """The gates must test the code that runs at the task's shape, and not a fallback for other sizes."""
    seen = observer.observe(Probe(shape))
    wanted, ran = ({kernel.name for kernel in each.conduct.kernels} for each in (own, seen))
    return not (seen.failed or seen.dropped) and wanted <= ran


def _interpretable(observer: Observer, task: Task, shapes: tuple[Shape, ...], plan: Plan) -> tuple[Shape, ...]:
    """Those that would have more programs than any shape within the scaled task's reach are left to a GPU."""
    full, kept = task.shapes.values(plan.full), []
    for shape in shapes:
        beyond = any(size > resizing.REACH * full[name] for name, size in task.shapes.values(shape).items())
        with suppress(TooLargeToInterpret):
            if beyond:
                observer.observe(Probe(shape, parameters=plan.changed), max_programs=SCALED_PROGRAMS)
            kept.append(shape)
    return tuple(kept)
