"""The training loop. It saves its state periodically, and resumes from it."""

import logging
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from phacobox.constants import CLASSES
from phacobox.util.files import atomic_write
from phacobox.util.geometry import Size
from phacobox.util.parallel import get_cpu_count
from phacobox_models import loss
from phacobox_models.augmentation.scene_generator import SceneGenerator
from phacobox_models.batches import Batch, build_batch
from phacobox_models.network import NetworkOutputs, Yolact, save_checkpoint
from phacobox_models.optimiser import MuonAdamOptimiser

SAVE_EVERY_STEPS = 100
CROPS = ((320, 256), (384, 224))
WHOLE_FRAMES = ((512, 288), (512, 288), (448, 320))
COPIED_FRACTION, MAX_COPY_SHIFT_PX = 0.25, 8  # For the tip consistency loss.
log = logging.getLogger(__name__)
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class TrainingRecipe:
    steps: int
    batch_pixels: int = 1_100_000
    learning_rate: float = 2e-3
    backbone_rate_factor: float = 0.4
    cropped_fraction: float = 0.0  # The first steps use `crop_sizes`, to fit more scenes.
    crop_sizes: tuple[Size, ...] = CROPS
    freezes_batch_norm: bool = False
    seed: int = 0

    def get_learning_rate(self, step: int) -> float:
        warm_up = (step + 1) / min(200, self.steps / 10)
        return self.learning_rate * min(warm_up, 1, 0.02 + (1 - step / self.steps) / 0.7)

    def get_image_size(self, step: int) -> Size:
        sizes = self.crop_sizes if step < self.steps * self.cropped_fraction else WHOLE_FRAMES
        return sizes[step % len(sizes)]

    @property
    def ema_decay(self) -> float:
        return 1 - 1 / min(300, 1 + self.steps / 10)


@dataclass(frozen=True)
class BatchDataset:
    """Batch N depends only on the seed and N, so a resumed run gets the same batches."""

    scenes: SceneGenerator
    recipe: TrainingRecipe

    def __getitem__(self, index: int) -> Batch:
        cv2.setNumThreads(0)
        rng = np.random.default_rng([self.recipe.seed, index])
        size = self.recipe.get_image_size(index)
        count = self.recipe.batch_pixels // (size[0] * size[1])
        return build_batch([self.scenes.generate_scene(rng, size) for _ in range(count)])


class Trainer:
    """Takes optimisation steps, and keeps an exponential moving average of the weights."""

    def __init__(
        self, network: Yolact, recipe: TrainingRecipe, absent_classes: tuple[int, ...] = ()
    ) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.network = network.to(self.device, memory_format=torch.channels_last).train()
        self.average = deepcopy(network).eval().requires_grad_(False)
        if self.device.type == "cpu":
            network.avoid_slow_cpu_gradients()
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.train(not recipe.freezes_batch_norm)
        self.optimiser = MuonAdamOptimiser(network, recipe.backbone_rate_factor)
        self._recipe = recipe
        is_known = [label not in absent_classes for label in range(len(CLASSES))]
        self._known_classes = torch.tensor(is_known, device=self.device)

    def take_step(self, batch: Tensors, step: int) -> dict[str, float]:
        """Return the loss terms."""
        self.network.zero_grad()
        terms = self._compute_losses({name: x.to(self.device) for name, x in batch.items()})
        torch.stack(list(terms.values())).sum().backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 10.0)
        self.optimiser.step(self._recipe.get_learning_rate(step))
        averages, weights = (
            [value for value in module.state_dict().values() if value.is_floating_point()]
            for module in (self.average, self.network)
        )
        get_ema_multi_avg_fn(self._recipe.ema_decay)(averages, weights, None)
        return {name: term.item() for name, term in terms.items()}

    def _compute_losses(self, batch: Tensors) -> Tensors:
        targets, images = loss.Targets(batch), _to_images(batch["rgb"])
        count = len(images)
        copies, shifts = _shift_images(images[: max(int(count * COPIED_FRACTION), 1)])
        both = _run(self.network, torch.cat([images, copies]))
        outputs, copy_outputs = both.select(slice(count)), both.select(slice(count, None))
        return loss.compute_losses(outputs, targets, self._known_classes) | {
            "consistency": loss.compute_tip_consistency_loss(
                outputs, copy_outputs, shifts, targets
            ),
            "kurtosis": loss.compute_kurtosis_loss(both),
        }


def train_network(
    network: Yolact,
    scenes: SceneGenerator,
    recipe: TrainingRecipe,
    directory: Path,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> None:
    """Write the averaged weights to `directory`."""
    trainer = Trainer(network, recipe, scenes.absent_classes)
    stateful = [trainer.network, trainer.average, trainer.optimiser]
    state_file, first_step = directory / "resume.pt", 0
    directory.mkdir(parents=True, exist_ok=True)
    if state_file.exists():
        first_step, states = torch.load(state_file, trainer.device)
        for part, state in zip(stateful, states, strict=True):
            part.load_state_dict(state)

    steps, started_s = range(first_step, recipe.steps), time.monotonic()
    worker_count = get_cpu_count() if trainer.device.type == "cuda" else 1
    loader = DataLoader(BatchDataset(scenes, recipe), None, sampler=steps, num_workers=worker_count)
    for step, batch in zip(steps, loader, strict=True):
        torch.manual_seed(recipe.seed * recipe.steps + step)
        terms = trainer.take_step(batch, step)
        on_progress(step / recipe.steps)
        if (step + 1) % SAVE_EVERY_STEPS == 0 or step + 1 == recipe.steps:
            save_checkpoint(trainer.average, directory)
            with atomic_write(state_file) as temporary_path:
                torch.save((step + 1, [part.state_dict() for part in stateful]), temporary_path)
            elapsed_s, total = time.monotonic() - started_s, sum(terms.values())
            log.info("Step %d of %d, %.0f s, loss %.2f", step + 1, recipe.steps, elapsed_s, total)


def _shift_images(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return `images` with sensor noise and random sub-pixel shifts, and the shifts (x, y)."""
    count, _, height, width = images.shape
    shifts = (2 * torch.rand(count, 2, device=images.device) - 1) * MAX_COPY_SHIFT_PX
    x, y = (
        (torch.arange(side, device=images.device) + 0.5 - shift[:, None]) * (2 / side) - 1
        for side, shift in zip((width, height), shifts.unbind(1), strict=True)
    )
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[..., None]), dim=3)
    shifted = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    shifted = shifted + 0.02 * torch.rand_like(shifted[:, :1, :1, :1]) * torch.randn_like(shifted)
    return shifted.contiguous(memory_format=torch.channels_last), shifts


def _to_images(rgb: Tensor) -> Tensor:
    return rgb.permute(0, 3, 1, 2) / 255


def _run(network: Yolact, images: Tensor) -> NetworkOutputs:
    has_bfloat16 = images.is_cuda or torch.cpu._is_avx512_bf16_supported()
    with torch.autocast(images.device.type, torch.bfloat16, enabled=has_bfloat16):
        outputs: NetworkOutputs = network(images)
    return outputs
