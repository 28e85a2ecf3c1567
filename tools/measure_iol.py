"""Measures the lens position model on simulated cohorts."""

import argparse
from collections import Counter, defaultdict

import numpy as np

from phacobox.iol.fitting.refit import refit_model
from phacobox.iol.fitting.training_set import IolTrainingSet, get_measured_position
from phacobox.iol.prediction_regions import is_inside_95
from phacobox.iol.simulation import TRUTHS, simulate_eyes

TEST_EYE_COUNT = 20_000
FIRST_SEED = 100  # the tests, and the choice of the network's settings, used lower ones


def measure_accuracy(cohort_count: int, eye_count: int) -> None:
    print("| Truth | Published / linear / network recommended | Mean coverage by target", end="")
    print(" | Single fits: range | Within 93–97% |\n|---|---|---|---|---|")
    for truth, heavy_tails in [*((truth, False) for truth in TRUTHS), ("linear", True)]:
        test_eyes = simulate_eyes(
            TEST_EYE_COUNT, truth, FIRST_SEED - 1, heavy_tails=heavy_tails
        ).eyes
        methods: Counter[str] = Counter()
        covered = defaultdict(list)
        for seed in range(FIRST_SEED, FIRST_SEED + cohort_count):
            cohort = simulate_eyes(eye_count, truth, seed, heavy_tails=heavy_tails)
            model = refit_model(IolTrainingSet(cohort.eyes, cohort.patients)).build_model(
                "measured"
            )
            for target, part in model.parts.items():
                methods[part.method] += 1
                errors = part.regression(test_eyes) - get_measured_position(test_eyes, target)
                covered[target].append(100 * is_inside_95(errors, part.error_covariance).mean())
        coverage_pct = np.array(list(covered.values()))
        cells = [
            truth + ", heavy tails" * heavy_tails,
            " / ".join(str(methods[name]) for name in ("published", "linear", "network")),
            ", ".join(f"{mean:.1f}%" for mean in coverage_pct.mean(axis=1)),
            f"{coverage_pct.min():.1f}–{coverage_pct.max():.1f}%",
            f"{(abs(coverage_pct - 95) <= 2).sum()} of {coverage_pct.size}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=10)
    parser.add_argument("--eyes", type=int, default=250)
    arguments = parser.parse_args()
    measure_accuracy(arguments.cohorts, arguments.eyes)


if __name__ == "__main__":
    main()
