"""A compact YOLACT: MobileNetV4 features, a small pyramid, prototypes and one prediction grid."""

from pathlib import Path
from types import MethodType
from typing import NamedTuple

import timm
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn import functional

from phacobox.constants import CLASSES
from phacobox.util.files import atomic_write
from phacobox.vision import yolact

BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
CHECKPOINT_FILE = "checkpoint.safetensors"


class NetworkOutputs(NamedTuple):
    prototypes: Tensor
    cells: Tensor
    semantic: Tensor
    residuals: list[Tensor]  # The residual sums at stride 16, which int8 degrades most.

    def select(self, images: slice) -> "NetworkOutputs":
        return NetworkOutputs(
            self.prototypes[images], self.cells[images], self.semantic[images], []
        )


def create_conv_block(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class PyramidMerge(nn.Module):
    """Upsamples a coarse feature map and merges it with the next finer one."""

    def __init__(self, coarse: int, fine: int, outputs: int) -> None:
        super().__init__()
        self.reduce = create_conv_block(coarse, outputs, 1)
        self.mix = create_conv_block(outputs + fine, outputs)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        reduced = self.reduce(coarse)
        with torch.autocast(fine.device.type, enabled=False):  # It would upsample in float32.
            upsampled = functional.interpolate(reduced, scale_factor=2.0, mode="nearest")
        return self.mix(torch.cat([upsampled, fine], dim=1))


class Yolact(nn.Module):
    """Takes RGB in 0..1 whose sides are multiples of 32. `vision.yolact` defines the outputs."""

    def __init__(self, pretrained: bool = False) -> None:
        super().__init__()
        backbone = timm.create_model(BACKBONE, pretrained=pretrained, drop_path_rate=0.05)
        self.stem = _create_fused_stem(backbone).requires_grad_(False)  # Its filters are generic.
        self.stages = nn.ModuleList(backbone.blocks[:4])
        self.context = create_conv_block(128, 192)
        self.to_16 = PyramidMerge(192, 96, 128)
        self.to_8 = PyramidMerge(128, 64, 64)
        self.refine_8 = create_conv_block(64, 64)
        self.to_4 = PyramidMerge(64, 32, 32)
        self.prototypes = create_conv_block(32, yolact.PROTOTYPES)
        self.back_to_16 = create_conv_block(64, 64, stride=2)
        self.head = nn.Sequential(create_conv_block(128 + 64, 128), create_conv_block(128, 128))
        self.cells = nn.Conv2d(128, yolact.CELL_CHANNELS, 1)
        self.semantic = nn.Conv2d(64, len(CLASSES) + 1, 1)  # An auxiliary output; not exported.
        self._initialise_head()

    def forward(self, rgb: Tensor) -> NetworkOutputs:
        at_4 = self.stages[0](self.stem(rgb))
        at_8 = self.stages[1](at_4)
        at_16, residuals = at_8, []
        for block in self.stages[2].children():
            residuals.append(at_16 := block(at_16))
        at_16 = self.to_16(self.context(self.stages[3](at_16)), at_16)
        at_8 = self.refine_8(self.to_8(at_16, at_8))
        prototypes = self.prototypes(self.to_4(at_8, at_4))
        cells = self.cells(self.head(torch.cat([at_16, self.back_to_16(at_8)], dim=1)))
        return NetworkOutputs(prototypes, cells, self.semantic(at_8), residuals)

    @torch.no_grad()
    def add_lens_state(self) -> None:
        """Give a network from an older checkpoint the lens-state channels, initialised to zero."""
        old, self.cells = self.cells, nn.Conv2d(self.cells.in_channels, yolact.CELL_CHANNELS, 1)
        for new_values, values in zip(self.cells.parameters(), old.parameters(), strict=True):
            new_values.zero_()[: len(values)] = values

    def avoid_slow_cpu_gradients(self) -> None:
        """Depthwise 5×5 gradients, and strided ones in bfloat16, have no fast CPU kernel."""
        forward = torch.autocast("cpu", enabled=False)(nn.Conv2d.forward)
        for layer in self.stages.modules():
            if isinstance(layer, nn.Conv2d) and layer.groups > 1:
                layer.requires_grad_(layer.kernel_size[0] <= 3)
                if layer.stride[0] > 1:
                    layer.forward = MethodType(
                        lambda m, x: forward(m, x.float()).to(x.dtype), layer
                    )

    @torch.no_grad()
    def _initialise_head(self) -> None:
        self.cells.weight.normal_(std=0.01)
        self.cells.bias.zero_()
        for anchor in range(yolact.ANCHORS):
            channels = self.cells.bias[anchor * yolact.ANCHOR_CHANNELS :]
            channels[yolact.PRESENCE] = -3.0
            channels[yolact.BOX] = 1.0


def load_checkpoint(directory: Path) -> Yolact:
    """A checkpoint without the lens-state channels gives a network without them."""
    network, weights = Yolact(), load_file(directory / CHECKPOINT_FILE)
    network.cells = nn.Conv2d(network.cells.in_channels, len(weights["cells.bias"]), 1)
    network.load_state_dict(weights)
    return network


def save_checkpoint(network: Yolact, directory: Path) -> None:
    weights = {n: w.half() if w.is_floating_point() else w for n, w in network.state_dict().items()}
    with atomic_write(directory / CHECKPOINT_FILE) as temporary_path:
        temporary_path.write_bytes(save({n: w.cpu().contiguous() for n, w in weights.items()}))


@torch.no_grad()
def _create_fused_stem(backbone: nn.Module) -> nn.Sequential:
    """The first convolution, with its batch norm and the input normalisation folded in."""
    stem = nn.utils.fuse_conv_bn_eval(backbone.conv_stem.eval(), backbone.bn1.eval())
    mean, std = (torch.tensor(backbone.pretrained_cfg[key]) for key in ("mean", "std"))
    stem.weight /= std[:, None, None]
    stem.bias -= (stem.weight * mean[:, None, None]).sum(dim=(1, 2, 3))
    return nn.Sequential(stem, nn.ReLU(inplace=True))
