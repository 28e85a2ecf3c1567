"""The paper's network in PyTorch: YOLACT on DarkNet-53 at 550x550, with random weights.

Prints its seconds per frame. Decoding, suppression and start-up are left out, in its favour.
"""

import statistics
import time

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

WIDTH, ANCHORS, CLASSES, PROTOTYPES = 256, 3, 11, 32


def make_conv_block(outputs: int = WIDTH, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(WIDTH, outputs, 3, stride, 1), nn.ReLU())


class DarknetYolact(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = timm.create_model("darknet53", features_only=True, out_indices=(3, 4, 5))
        self.lateral = nn.ModuleList(nn.Conv2d(inputs, WIDTH, 1) for inputs in (256, 512, 1024))
        self.smooth = nn.ModuleList(make_conv_block() for _ in range(3))
        self.down = nn.ModuleList(make_conv_block(stride=2) for _ in range(2))
        enlarge = nn.Upsample(scale_factor=2, mode="bilinear")
        self.prototypes = nn.Sequential(
            make_conv_block(),
            make_conv_block(),
            make_conv_block(),
            enlarge,
            make_conv_block(),
            nn.Conv2d(WIDTH, PROTOTYPES, 1),
        )
        self.head = nn.Sequential(
            make_conv_block(), make_conv_block(ANCHORS * (4 + CLASSES + PROTOTYPES))
        )

    def forward(self, image: Tensor) -> list[Tensor]:
        levels = [layer(x) for layer, x in zip(self.lateral, self.backbone(image), strict=True)]
        for fine in (1, 0):
            levels[fine] += interpolate(levels[fine + 1], levels[fine].shape[2:], mode="bilinear")
        levels = [layer(x) for layer, x in zip(self.smooth, levels, strict=True)]
        for layer in self.down:
            levels.append(layer(levels[-1]))
        return [self.prototypes(levels[0]), *map(self.head, levels)]


if __name__ == "__main__":
    network, seconds = DarknetYolact().eval(), []
    with torch.inference_mode():
        for _ in range(15):
            started = time.perf_counter()
            network(torch.rand(1, 3, 550, 550))
            seconds.append(time.perf_counter() - started)
    print(statistics.median(seconds[3:]))
