"""How often the leaderboard's intervals hold the truth, and how often `compare` parts two equal models.

Each task has a chance of a pass, drawn from one of several laws, and each sample is a coin with that chance.
"""

import argparse
from collections.abc import Callable
from itertools import product

import numpy as np

from kernel_contract.reporting.intervals import Estimate, geometric_mean, mean_over_tasks, paired_change
from kernel_contract.reporting.metrics import pass_at

Law = Callable[[np.random.Generator, int], np.ndarray]
LAWS: dict[str, Law] = {
    "even": lambda chance, tasks: chance.uniform(size=tasks),
    "mostly all or nothing": lambda chance, tasks: chance.beta(0.2, 0.2, tasks),
    "mostly hard": lambda chance, tasks: chance.beta(0.3, 3, tasks),
    "nearly all solved": lambda chance, tasks: chance.beta(10, 0.3, tasks),
    "alike": lambda chance, tasks: np.full(tasks, 0.5),
}
SAMPLES = (1, 8)


def _holds(estimate: Estimate, truth: float) -> bool:
    return estimate.low <= truth <= estimate.high


def simulate(tasks: int, trials: int, seed: int) -> dict[str, float]:
    """The worst over all laws and numbers of samples."""
    chance, covered, parted, found = np.random.default_rng(seed), [], [], []
    for law, n in product(LAWS.values(), SAMPLES):
        many, draws = law(chance, 200_000), [law(chance, tasks) for _ in range(trials)]
        for k in {1, n}:
            truth, of_count = 1 - np.mean((1 - many) ** k), np.array([pass_at(k, n, c) for c in range(n + 1)])
            estimates = (mean_over_tasks(of_count[chance.binomial(n, each)].tolist()) for each in draws)
            covered.append(np.mean([_holds(estimate, truth) for estimate in estimates]))

        def change(first: np.ndarray, second: np.ndarray, n: int = n) -> Estimate:
            return paired_change(*((chance.binomial(n, each) / n).tolist() for each in (first, second)))

        # Equal on every task, and equal only on average.
        for others in (draws, [law(chance, tasks) for _ in range(trials)]):
            parted.append(np.mean([not _holds(change(*pair), 0) for pair in zip(draws, others, strict=True)]))
        if law is LAWS["even"] and n > 1:
            found = [change(0.8 * each, 0.8 * each + 0.1).low > 0 for each in draws]
    speedups = [[geometric_mean(chance.normal(0, s, tasks).tolist()) for _ in range(trials)] for s in (0.3, 1.5)]
    return {
        "pass@k covered": float(min(covered)),
        "Geomean covered": float(min(np.mean([_holds(estimate, 1) for estimate in each]) for each in speedups)),
        "Equal models parted": float(max(parted)),
        "A gain of 10 points found": float(np.mean(found)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for tasks in (5, 50, 250):
        figures = simulate(tasks, options.trials, options.seed)
        print(f"{tasks} tasks: {', '.join(f'{name} {share:.1%}' for name, share in figures.items())}", flush=True)


if __name__ == "__main__":
    main()
