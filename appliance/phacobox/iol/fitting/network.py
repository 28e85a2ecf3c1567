"""The paper's network: hidden layers of 10 and 8, trained by Levenberg-Marquardt.

SciPy's Levenberg-Marquardt cannot stop on a validation set, and scikit-learn has none.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from sklearn.preprocessing import StandardScaler
from threadpoolctl import ThreadpoolController

from phacobox.iol.fitting.linear import select_network_inputs
from phacobox.iol.model import Layer, Regression, compute_activations

HIDDEN_UNITS = (10, 8)
MAX_STEPS = 60
EARLY_STOPPING_PATIENCE = 6  # steps without a better validation error
# There are more weights than training eyes, so each run has an L2 penalty.
WEIGHT_DECAYS = (3.0, 1.0, 0.2)
MAX_DAMPING = 1e8

Layers = tuple[Layer, ...]
_THREAD_POOLS = ThreadpoolController()


def fit_network(
    names: Sequence[str],
    columns: np.ndarray,
    outcomes: np.ndarray,
    is_validation: np.ndarray,
    rng: np.random.Generator,
) -> Regression:
    """The `is_validation` rows are held out, to select the weight decay and stop early."""
    is_training = ~is_validation
    selected = select_network_inputs(columns[is_training], outcomes[is_training])
    if not selected:
        return Regression((), ((np.zeros((0, outcomes.shape[1])), outcomes.mean(axis=0)),))
    scaler = StandardScaler().fit(columns[is_training][:, selected])
    inputs = scaler.transform(columns[:, selected])
    # One scale for X and Y, so that the loss is the squared error that is reported.
    centre = outcomes[is_training].mean(axis=0)
    spread = float(np.sqrt(outcomes[is_training].var(axis=0).mean())) or 1.0
    targets = (outcomes - centre) / spread

    def compute_validation_mse(layers: Layers) -> float:
        outputs = compute_activations(layers, inputs[is_validation])[-1]
        return float(np.mean((outputs - targets[is_validation]) ** 2))

    def train(decay: float) -> Layers:
        steps = run_levenberg_marquardt(inputs[is_training], targets[is_training], decay, rng)
        best, best_step = next(steps), 0
        for step, layers in enumerate(steps, 1):
            if compute_validation_mse(layers) < compute_validation_mse(best):
                best, best_step = layers, step
            elif step - best_step >= EARLY_STOPPING_PATIENCE:
                break
        return best

    # On a busy machine, BLAS thread contention makes these small solves 100 times slower.
    with _THREAD_POOLS.limit(limits=1):
        first, middle, last = min(map(train, WEIGHT_DECAYS), key=compute_validation_mse)
    # Fold the scaling into the outer layers, so that the model takes unscaled inputs.
    first = first[0] / scaler.scale_[:, None], first[1] - (scaler.mean_ / scaler.scale_) @ first[0]
    last = last[0] * spread, last[1] * spread + centre
    return Regression(tuple(names[index] for index in selected), (first, middle, last))


def run_levenberg_marquardt(
    inputs: np.ndarray, targets: np.ndarray, decay: float, rng: np.random.Generator
) -> Iterator[Layers]:
    """Yield the initial layers, then those after each step that lowers the penalised error."""
    shapes = list(pairwise((inputs.shape[1], *HIDDEN_UNITS, targets.shape[1])))
    weights = np.concatenate([rng.normal(0, 0.7 / n**0.5, (n + 1) * m) for n, m in shapes])

    def compute_cost(weights: np.ndarray) -> float:
        errors = compute_activations(unpack_layers(weights, shapes), inputs)[-1] - targets
        return float((errors**2).sum() + decay * weights @ weights)

    damping, identity = 10.0, np.eye(len(weights))
    for _ in range(MAX_STEPS):
        yield (layers := unpack_layers(weights, shapes))
        outputs, jacobian = compute_jacobian(layers, inputs)
        curvature = jacobian.T @ jacobian
        gradient = jacobian.T @ (outputs - targets).ravel() + decay * weights
        current_cost = compute_cost(weights)
        while True:
            factor = cho_factor(curvature + (decay + damping) * identity, check_finite=False)
            candidate = weights - cho_solve(factor, gradient, check_finite=False)
            if compute_cost(candidate) < current_cost:
                break
            if (damping := damping * 4) > MAX_DAMPING:
                return
        weights, damping = candidate, damping / 3


def unpack_layers(weights: np.ndarray, shapes: Sequence[tuple[int, int]]) -> Layers:
    layers, start = [], 0
    for inputs, units in shapes:
        block = weights[start : start + (inputs + 1) * units].reshape(-1, units)
        layers.append((block[:-1], block[-1]))
        start += block.size
    return tuple(layers)


def compute_jacobian(layers: Layers, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the outputs, and their derivatives: (eyes × outputs) rows by weights."""
    *signals, outputs = compute_activations(layers, inputs)
    eye_count, width = outputs.shape
    slope = np.broadcast_to(np.eye(width), (eye_count, width, width))
    blocks = []
    for (weights, _), signal in zip(layers[::-1], signals[::-1], strict=True):
        by_weight = signal[:, None, :, None] * slope[:, :, None, :]
        blocks += [slope.reshape(eye_count * width, -1), by_weight.reshape(eye_count * width, -1)]
        slope = slope @ weights.T * (1 - signal**2)[:, None, :]
    return outputs, np.hstack(blocks[::-1])
