"""Muon for the dense convolutions, which it trains in far fewer steps, and AdamW for the rest."""

import torch
from torch import Tensor, nn

MOMENTUM, WEIGHT_DECAY = 0.95, 0.05
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5


class MuonAdamOptimiser:
    """`torch.optim.Muon` takes only 2-D weights, and its bfloat16 is very slow on most CPUs."""

    def __init__(self, network: nn.Module, backbone_rate_factor: float) -> None:
        self._dense: list[tuple[Tensor, Tensor, float]] = []
        groups = []
        for name, weight in network.named_parameters():
            if not weight.requires_grad:
                continue
            rate_factor = backbone_rate_factor if name.startswith("stages") else 1.0
            is_output = name.startswith(("cells", "semantic"))
            if weight.ndim == 4 and weight.shape[1] > 1 and not is_output:
                self._dense.append((weight, torch.zeros_like(weight), rate_factor))
            else:
                groups.append({"params": [weight], "rate_factor": rate_factor})
        self._adam = torch.optim.AdamW(groups, weight_decay=0.0, betas=(0.9, 0.98), fused=True)

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = learning_rate * group["rate_factor"]
        self._adam.step()
        for weight, momentum, rate_factor in self._dense:
            momentum.lerp_(weight.grad, 1 - MOMENTUM)
            update = _orthogonalise(weight.grad.lerp(momentum, MOMENTUM).flatten(1))
            update *= 0.2 * max(update.shape) ** 0.5  # Matches the RMS of an AdamW update.
            weight -= (
                learning_rate * rate_factor * (WEIGHT_DECAY * weight + update.reshape_as(weight))
            )

    def state_dict(self) -> dict[str, object]:
        return {"adam": self._adam.state_dict(), "momenta": [m for _, m, _ in self._dense]}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._adam.load_state_dict(state["adam"])
        for (_, momentum, _), saved in zip(self._dense, state["momenta"], strict=True):
            momentum.copy_(saved)


def _orthogonalise(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
