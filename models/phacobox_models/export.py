"""Exports a checkpoint to ONNX, and quantises that to int8."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from torch import Tensor, nn

from phacobox.vision.segmenter import GPU_MODEL_FILE, MODEL_FILE
from phacobox_models.augmentation.scene_generator import SceneGenerator
from phacobox_models.network import Yolact, load_checkpoint
from phacobox_models.training import WHOLE_FRAMES
from phacobox_models.weight_equalisation import equalise_channels

FLOAT_FILE = "model.float.onnx"
CALIBRATION_SCENES = 64


class ExportWrapper(nn.Module):
    """Takes uint8 images and returns float32 outputs, both with channels last."""

    def __init__(self, network: Yolact, dtype: torch.dtype) -> None:
        super().__init__()
        self.network, self.dtype = network.to(dtype), dtype
        if dtype == torch.float32:  # In float16 these weights would underflow.
            network.stem[0].weight.data /= 255

    def forward(self, rgb: Tensor) -> tuple[Tensor, ...]:
        images = rgb.permute(0, 3, 1, 2).to(self.dtype)
        if self.dtype == torch.float32:
            outputs = self.network(images)[:2]
        else:
            outputs = [output.float() for output in self.network(images / 255)[:2]]
        return tuple(output.permute(0, 2, 3, 1) for output in outputs)


def export_float_model(directory: Path) -> None:
    """Write the float16 graph for GPUs, and the float32 graph that `quantise_model` reads."""
    for dtype, file_name in ((torch.float16, GPU_MODEL_FILE), (torch.float32, FLOAT_FILE)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            torch.onnx.export(
                ExportWrapper(load_checkpoint(directory), dtype).eval(),
                (torch.zeros(1, 64, 96, 3, dtype=torch.uint8),),
                directory / file_name,
                input_names=["rgb"],
                output_names=["prototypes", "cells"],
                dynamic_axes={"rgb": {1: "height", 2: "width"}},
                opset_version=17,
                dynamo=False,  # The newer exporter writes source paths into the model.
            )


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, images: list[np.ndarray]) -> None:
        self._inputs = ({"rgb": image} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def quantise_model(directory: Path, scenes: SceneGenerator) -> None:
    rng = np.random.default_rng(0)
    images = [
        scenes.generate_scene(rng, WHOLE_FRAMES[0]).rgb[None] for _ in range(CALIBRATION_SCENES)
    ]
    model = onnx.load(directory / FLOAT_FILE)
    # The outputs stay float: their channels differ too much in range to share one scale.
    nodes = model.graph.node
    float_nodes = [n.name for n in nodes if n.op_type == "Transpose" or "/cells/" in n.name]
    with tempfile.TemporaryDirectory() as temporary_directory:
        prepared, quantised = (Path(temporary_directory, f"{name}.onnx") for name in ("in", "out"))
        quantization.quant_pre_process(model, prepared, skip_symbolic_shape=True)
        model = onnx.load(prepared)
        equalise_channels(model, images)
        quantization.quantize_static(
            model,
            quantised,
            CalibrationReader(images),
            per_channel=True,
            reduce_range=True,  # 8-bit weights overflow on x86 processors without VNNI.
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=float_nodes,
            extra_options={"CalibMovingAverage": True},
        )
        onnx.save(_keep_prototypes_float(onnx.load(quantised)), directory / MODEL_FILE)


def _keep_prototypes_float(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replace their final quantisation with the ReLU that it implied, to save OpenVINO a copy."""
    nodes = model.graph.node
    producers = {name: node for node in nodes for name in node.output}
    dequantise = producers[producers["prototypes"].input[0]]
    quantise = producers[dequantise.input[0]]
    constants = [value for value in model.graph.initializer if value.name in quantise.input]
    dequantise.CopyFrom(onnx.helper.make_node("Relu", quantise.input[:1], dequantise.output))
    nodes.remove(quantise)
    for value in constants:
        model.graph.initializer.remove(value)
    return model
