"""Choose the shapes that probes use: some from the task alone, and some from a candidate's own numbers."""

import math
from collections.abc import Iterable, Iterator

from kernel_contract.core.landmarks import Landmarks
from kernel_contract.core.probe import Shape
from kernel_contract.tasks.shapes import Shapes

REACH = 4  # Each size may be this many times the task's own. The prompt says so.
_MAX_LONGER, _MAX_GUIDED, _MAX_VAST, _MAX_AT_ONE = 8, 12, 4, 6
_MAX_GRID_HEIGHT = 65_535
_ROOM_FOR_A_WINDOW = 12
_TRITON_ALIGNMENT = 16  # It compiles another kernel for multiples of this.


def _primes(start: int, step: int) -> Iterator[int]:
    number = start
    while number > 2:
        if all(number % factor for factor in range(2, math.isqrt(number) + 1)):
            yield number
        number += step


def _change_all(shapes: Shapes, shape: Shape, options: dict[str, list[int]]) -> Shape:
    at_once = shapes.shape({name: choices[0] for name, choices in options.items()}) if options else shape
    if shapes.elements(at_once) is not None:
        return at_once
    for name, (first, *others) in options.items():
        shape = shapes.change(shape, name, dict.fromkeys([*shapes.near(name, first), *others]))
    return shape


def small(shapes: Shapes, base: Shape) -> Shape:
    """Small distinct primes, so that swapped dimensions show."""
    options = {}
    for (name, value), prime in zip(shapes.values(base).items(), _primes(3, 1), strict=False):
        options[name] = [prime, *(other for other in (8, 17, 24, 37, 67) if prime < other < value)]
    return _change_all(shapes, base, options)


def odd(shapes: Shapes, base: Shape) -> Shape:
    """Distinct primes just below the sizes of `base`: several tiles and a tail."""
    options: dict[str, list[int]] = {}
    for name, value in shapes.values(base).items():
        taken = {choices[0] for choices in options.values()}
        prime = next((p for p in _primes(value - 1, -1) if p not in taken), 3)
        options[name] = [prime, value - value // 4, value + value // 2]
    changed = _change_all(shapes, base, options)
    for name, value in shapes.values(base).items():
        if shapes.values(changed)[name] == value:  # The nearest to the prime was the size itself.
            changed = shapes.change(changed, name, [*shapes.near(name, value + 1, least=value + 1), value // 2 or 2])
    return changed


def remainders(shapes: Shapes, base: Shape, full: Shape, budget: int) -> tuple[Shape, ...]:
    """Four sizes in a row, so that a stride or a window leaves each remainder. The model stays the same."""
    found, own = [], shapes.values(full)
    for more in range(_ROOM_FOR_A_WINDOW, _ROOM_FOR_A_WINDOW + 4):
        shape = base
        for name, size in shapes.values(base).items():
            if name in shapes.of_inputs_alone and size + more <= REACH * own[name]:
                shape = shapes.change(shape, name, [size + more], budget)
        found.append(shape)
    return tuple(shape for shape in dict.fromkeys(found) if shape != base)


def ones(shapes: Shapes, base: Shape) -> Shape:
    """A size that can be nothing else but 1 is broadcast there, which no caller means."""
    return _change_all(shapes, base, {name: [1 if shapes.varies(name) else own] for name, own in shapes.sizes.items()})


def each_at_one(shapes: Shapes, base: Shape) -> tuple[Shape, ...]:
    """As one new token meets a long cache. A size that cannot change on its own would only be broadcast."""
    values, own = shapes.values(base), shapes.sizes
    free = (
        name
        for name in own
        if any(shapes.elements(((name, n),)) for n in (2 * own[name], max(own[name] // 2, 2)) if n != own[name])
    )
    found = (shapes.shape(values | {name: 1}) for name in free)
    return tuple(shape for shape in found if shape != base and shapes.elements(shape))[:_MAX_AT_ONE]


def each_alone(shapes: Shapes, at_ones: Shape, full: Shape, budget: int) -> tuple[Shape, ...]:
    """One size long and all others at 1, for a path that two sizes of 1 choose, or that expects a short cache."""
    own = shapes.values(full)
    found = (shapes.change(at_ones, name, _above(shapes, name, own[name], REACH), budget) for name in own)
    return tuple(shape for shape in found if shape != at_ones)[:_MAX_AT_ONE]


def equal(shapes: Shapes, base: Shape) -> Shape:
    """As many queries as keys, say. The other shapes keep sizes apart. This value is within every size's reach."""
    return _change_all(shapes, base, {name: [REACH] for name in shapes.sizes})


def _above(shapes: Shapes, name: str, own: int, times: float) -> list[int]:
    most = int(times * own)
    return shapes.near(name, next(_primes(most, -1), 2), least=own + 1, most=most) + [most] * (most > own)


def longest(shapes: Shapes, name: str, base: Shape, full: Shape, budget: int) -> Shape:
    """One size as near to its reach as the budget allows, with the others as in `base`, or at 1 if that helps."""
    own = shapes.values(full)[name]
    for times in (REACH, 2, 1.25):
        for start in (base, ones(shapes, base)):
            if (longer := shapes.change(start, name, _above(shapes, name, own, times), budget)) != start:
                return longer
    return base


def longer(shapes: Shapes, base: Shape, full: Shape, budget: int) -> tuple[Shape, ...]:
    """Each size at its longest, and then all that fit above their own at once."""
    found, together = [], full
    for name, own in list(shapes.values(full).items())[:_MAX_LONGER]:
        found.append(longest(shapes, name, base, full, budget))
        together = shapes.change(together, name, _above(shapes, name, own, 2.5), budget)
    return tuple(shape for shape in dict.fromkeys([*found, together]) if shape not in (base, full))


def short_of_reach(shapes: Shapes, full: Shape, tried: Iterable[Shape]) -> dict[str, int]:
    """The sizes that stay well below their reach, with the most that each gets."""
    values = [shapes.values(shape) for shape in (full, *tried)]
    most = {name: max(each[name] for each in values) for name in shapes.sizes}
    return {name: size for name, size in most.items() if size < (REACH - 1) * values[0][name]}


def _with_sizes(shapes: Shapes, base: Shape, full: Shape, wanted: dict[str, int], budget: int) -> Iterator[Shape]:
    """As few shapes as give each size its wanted value, if that is within its reach."""
    own = shapes.values(full)
    left = {name: size for name, size in reversed(wanted.items()) if 0 < size <= REACH * own[name]}
    while left:
        shape = base
        for name, size in left.items():
            shape = shapes.change(shape, name, shapes.near(name, size, least=size)[:2], budget)
        if shape == base:
            return
        yield shape
        left = {name: size for name, size in left.items() if shapes.values(shape)[name] == shapes.values(base)[name]}


def _past(shapes: Shapes, base: Shape, full: Shape, elements: int, budget: int) -> Shape | None:
    """Grow one size after another, until the largest tensor has just over so many elements."""
    shape = base
    for name, own in shapes.values(full).items():
        if (largest := shapes.largest(shape)) > elements:
            break
        now, most = shapes.values(shape)[name], REACH * own
        doubled = shapes.largest(shapes.change(shape, name, shapes.near(name, 2 * now, least=now + 1)))
        if doubled > largest > 0:
            # A size counts twice in a square matrix.
            wanted = now * (elements / largest) ** (1 / max(round(math.log2(doubled / largest)), 1))
            size = min(int(wanted * 1.01) + 1, most)
            shape = shapes.change(shape, name, shapes.near(name, size, least=size, most=most), budget)
    return shape if shapes.largest(shape) > elements else None


def _thresholds(marks: Landmarks) -> list[int]:
    """Counts of elements past which a candidate may change: a limit, or a capped grid of blocks."""
    return list(dict.fromkeys([*marks.limits, *marks.caps, *(cap * n for cap in marks.caps for n in marks.blocks)]))


def guided(shapes: Shapes, marks: Landmarks, base: Shape, full: Shape, budget: int) -> tuple[Shape, ...]:
    """Sizes at, and just past, the numbers in a candidate's source."""
    own = shapes.values(full)

    def everywhere(size: int) -> Iterator[Shape]:
        return _with_sizes(shapes, base, full, dict.fromkeys(own, size), budget)

    def search() -> Iterator[Shape | None]:
        # Odd multiples pass a test for alignment, and fill no larger block.
        for step in dict.fromkeys((_TRITON_ALIGNMENT, *marks.moduli[:2])):
            multiples = {name: step * (3 if 3 * step <= REACH * size else 1) for name, size in own.items()}
            yield next(_with_sizes(shapes, base, full, multiples, budget), None)
            if step in marks.moduli:
                yield next(_with_sizes(shapes, base, full, dict(list(multiples.items())[-1:]), budget), None)
        # One element in the last block.
        tails = {name: max((n for n in marks.blocks if n < REACH * size), default=-1) + 1 for name, size in own.items()}
        yield from _with_sizes(shapes, base, full, tails, budget)
        for limit in dict.fromkeys((*marks.limits, *marks.caps)):
            at_limit: list[Shape | None] = [*everywhere(limit), *everywhere(limit + 1)]
            yield from at_limit or [_past(shapes, base, full, limit, budget)]

    found: dict[Shape, None] = {}
    for shape in search():
        if shape is not None and shape not in (base, full):
            found[shape] = None
        if len(found) == _MAX_GUIDED:
            break
    return tuple(found)


def aligned(shapes: Shapes, marks: Landmarks, shape: Shape) -> bool:
    """Whether one of its sizes is an odd multiple of something that the candidate tests for."""
    sizes = shapes.values(shape).values()
    return any(size % (2 * step) == step for size in sizes for step in marks.moduli[:2])


def spanning(shapes: Shapes, marks: Landmarks, base: Shape, full: Shape, budget: int) -> tuple[Shape, ...]:
    """For a task that is scaled down: each size that would fill two of the candidate's blocks, and no longer does."""
    found = []
    for name, scaled in shapes.values(full).items():
        block = max((n for n in marks.blocks if 2 * n < REACH * shapes.sizes[name]), default=0)
        if 2 * block >= REACH * scaled:
            sizes = shapes.near(name, next(_primes(2 * block, 1)))
            grown = ((start, shapes.change(start, name, sizes, budget)) for start in (base, ones(shapes, base)))
            found += [shape for start, shape in grown if shape != start][:1]
    return tuple(found)


def vast(shapes: Shapes, marks: Landmarks, grid_height: int, full: Shape, budget: int) -> tuple[Shape, ...]:
    """Shapes within reach that are larger than the task's own, and pass a grid limit, 32-bit offsets or a threshold."""
    found: list[Shape | None] = []
    if REACH * grid_height > _MAX_GRID_HEIGHT:
        for name, own in shapes.values(full).items():
            size = min(own * (_MAX_GRID_HEIGHT + 1024) // grid_height + 1, REACH * own)
            found.append(shapes.change(full, name, shapes.near(name, size, least=size), budget))
    largest = shapes.largest(full)
    # A small task may grow in every size. A large one is held to the reach of one, for the cost.
    most = max(REACH * largest, 1 << 22)
    limits = sorted((limit for limit in (2**31, *_thresholds(marks)) if largest <= limit < most), reverse=True)
    found += [_past(shapes, full, full, limit, budget) for limit in limits[:_MAX_VAST]]
    return tuple(shape for shape in dict.fromkeys(found) if shape is not None and shape != full)


def differs_at_full(shapes: Shapes, marks: Landmarks, battery: Shape, full: Shape) -> bool:
    """Whether the candidate compares something with a number that lies between the two shapes."""
    spans = [*zip(shapes.values(battery).values(), shapes.values(full).values(), strict=True)]
    spans.append((shapes.largest(battery), shapes.largest(full)))
    return any(low <= limit <= high for limit in marks.limits for low, high in spans if low < high)
