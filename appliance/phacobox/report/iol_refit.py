"""The report of `phacobox iol fit`."""

import numpy as np

from phacobox.iol.fitting.cross_validation import FOLD_COUNT
from phacobox.iol.fitting.refit import RefitResult
from phacobox.iol.fitting.statistics import SIGNIFICANCE_LEVEL
from phacobox.iol.fitting.summary import summarise_target
from phacobox.iol.fitting.training_set import get_measured_position
from phacobox.iol.model import METHODS, TARGETS, IolModel
from phacobox.report.charts import Chart
from phacobox.report.iol_charts import build_axis, plot_bland_altman, plot_histograms, plot_scatter
from phacobox.report.rendering import render_file

PREDICTOR_TITLES = {
    "constant": "Constant",
    "al_mm": "Axial length",
    "lt_mm": "Lens thickness",
    "leq_mm": "Lens equator depth",
    "decentration_x_mm": "Decentration X",
    "decentration_y_mm": "Decentration Y",
    "tilt_x_deg": "Tilt X",
    "tilt_y_deg": "Tilt Y",
    "cct_mm": "Corneal thickness",
    "acd_mm": "Chamber depth",
    "w2w_mm": "White-to-white",
}


def render_refit(refit: RefitResult, model: IolModel) -> str:
    targets = [
        target._asdict()
        | summarise_target(refit, name)
        | {"saved": model.parts[name].method, "charts": _plot_target(refit, name)}
        for name, target in TARGETS.items()
    ]
    return render_file(
        "iol_refit.html",
        model=model,
        targets=targets,
        notices=refit.training_set.notices,
        patients=refit.training_set.patients.max() + 1,
        left_eyes=refit.training_set.eyes.is_left.sum(),
        repeats=len(refit.held_out["tilt"].folds),
        seed=refit.seed,
        FOLDS=FOLD_COUNT,
        METHODS=METHODS,
        PREDICTOR_TITLES=PREDICTOR_TITLES,
        SIGNIFICANT=SIGNIFICANCE_LEVEL,
    )


def _plot_target(refit: RefitResult, target: str) -> list[list[Chart]]:
    """Return rows of charts of the first repeat, so that each eye appears once."""
    truth, unit = get_measured_position(refit.training_set.eyes, target), TARGETS[target].unit
    errors = {METHODS[method]: each[0] for method, each in refit.held_out[target].errors.items()}
    all_errors = np.array(list(errors.values()))
    if truth.shape[1] == 2:
        axes = (build_axis(f"{letter}, {unit}", truth, True) for letter in "XY")
        x, y = (build_axis(f"Error in {letter}, {unit}", all_errors, True) for letter in "XY")
        by_method = [plot_scatter(f"{title}: error", each, x, y) for title, each in errors.items()]
        return [[plot_scatter("Measured after surgery", truth, *axes), *by_method]]
    error = build_axis("Predicted − measured, mm", all_errors, symmetric=True)
    mean = build_axis("Mean of predicted and measured, mm", truth + all_errors / 2)
    return [
        [
            plot_bland_altman(f"{title}: Bland-Altman", truth[:, 0], each[:, 0], mean, error)
            for title, each in errors.items()
        ],
        plot_histograms({f"{title}: errors": each[:, 0] for title, each in errors.items()}, error),
    ]
