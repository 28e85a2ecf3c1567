"""Fits the step priors, and calibrates confidence and tracking quality.

Usage: python -m tools.steps.fit DATA_DIR --left-out MODEL COCO_DIR [SURGERY ...] [--left-out ...]
"""

import json
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from statsmodels.genmod.families import Binomial
from statsmodels.genmod.generalized_linear_model import GLM

from phacobox.constants import LENS_STATES
from phacobox.surgery.calibration import CALIBRATION_FILE, LogisticModel, load_calibration
from phacobox.surgery.steps.lens_state import LensStateModel, to_logits
from phacobox.surgery.steps.priors import PRIORS_FILE
from phacobox.surgery.tracking_quality import describe_frames
from tools.steps.left_out import LeftOutSet, create_parser, observe_left_out
from tools.steps.priors import fit_priors
from tools.steps.timelines import read_timelines
from tools.steps.trials import generate_trials

SEED = 1  # the scores use another
# The number of trials for each kind of recording, by level of errors.
TRIAL_COUNTS = {"familiar": 9, "unseen": 30, "severe": 15}
RIDGE_PENALTY = 3e-4


def fit_logistic(rows: list[dict[str, np.ndarray]], outcomes: list[np.ndarray]) -> LogisticModel:
    names, targets = list(rows[0]), np.concatenate(outcomes).astype(float)
    columns = [np.concatenate([row[name] for row in rows]) for name in names]
    model = GLM(targets, np.column_stack([np.ones(len(targets)), *columns]), Binomial())
    intercept, *weights = model.fit_regularized(alpha=RIDGE_PENALTY, L1_wt=0).params.tolist()
    return LogisticModel(dict(zip(names, weights, strict=True)), intercept)


def fit_lens_model(sets: list[LeftOutSet]) -> LensStateModel | None:
    """Return None if the models have no lens-state output."""
    logits = np.concatenate([to_logits(s.frames["lens_state"]) for s in sets if not s.degradation])
    states = np.concatenate([s.labels["lens_state"] for s in sets if not s.degradation])
    is_known = (states >= 0) & logits.any(axis=1)
    if not is_known.any():
        return None
    logits, states = logits[is_known], states[is_known]
    means = np.array([logits[states == state].mean(axis=0) for state in range(len(LENS_STATES))])
    # Centred logits have two degrees of freedom.
    return LensStateModel(
        means.tolist(), float(np.square(logits - means[states]).sum(axis=1).mean() / 2)
    )


def write_rounded(file: Path, content: object) -> None:
    rounded = json.loads(json.dumps(content), parse_float=lambda text: float(f"{float(text):.3g}"))
    file.write_text(json.dumps(rounded, indent=1) + "\n")


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    timelines, calibration = read_timelines(arguments.data), load_calibration()
    write_rounded(
        PRIORS_FILE, {name: asdict(prior) for name, prior in fit_priors(timelines).items()}
    )
    if sets := observe_left_out(arguments):
        calibration = replace(
            calibration,
            lens_model=fit_lens_model(sets) or calibration.lens_model,
            frame_error=fit_logistic(
                [describe_frames(s.frames) for s in sets], [s.labels["is_wrong"] for s in sets]
            ),
        )
    features, precisions = [], []
    for level, count in TRIAL_COUNTS.items():
        for trial in generate_trials(timelines, level, count, SEED):
            detection = trial.detect_steps(calibration)
            features.append(detection.features)
            precisions.append(trial.compute_precisions(detection.steps))
    calibration = replace(calibration, step_confidence=fit_logistic(features, precisions))
    write_rounded(CALIBRATION_FILE, asdict(calibration))
    print(f"Wrote {PRIORS_FILE} and {CALIBRATION_FILE}")


if __name__ == "__main__":
    main()
