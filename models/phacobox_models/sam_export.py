"""Exports SAM 2.1 once, so that a unit runs it without PyTorch."""

import logging
import warnings
from pathlib import Path

import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import Tensor, nn

from phacobox.vision.sam import FLOAT, INT8, QUANTISED, SAM_PX, get_graph_path
from phacobox_models import sam_graphs

INT8_ARITHMETIC = 4  # MatMulNBits's accuracy_level for int8 arithmetic.


def export_sam(checkpoint: Path, directory: Path) -> None:
    """`checkpoint` holds the published config.json and model.safetensors."""
    model = sam_graphs.load_reference_model(checkpoint)
    rgb = torch.zeros(SAM_PX, SAM_PX, 3, dtype=torch.uint8)
    encoder = sam_graphs.EncoderGraph(model)
    fine, middle, features, _ = encoder(rgb)
    memory_inputs = {
        "features": features,
        "logits": fine[0, 0],
        "prompted": torch.ones(1),
        "absent": torch.zeros(1),
    }
    memory = sam_graphs.MemoryGraph(model)
    memory_bank = {
        "memories": memory(**memory_inputs).expand(2, -1, -1),
        "ages": torch.arange(2),
        "pointers": torch.zeros(3, model.hidden_dim),
        "waits": torch.ones(3),
    }
    prompt = {"points": torch.zeros(3, 2), "labels": torch.ones(3, dtype=torch.int64)}
    image_features = {"fine": fine, "middle": middle, "features": features}
    graphs = {
        "encoder": (encoder, {"rgb": rgb}, {}),
        "attention": (sam_graphs.AttentionGraph(model), {"features": features}, memory_bank),
        "memory": (memory, memory_inputs, {}),
        "decoder": (sam_graphs.DecoderGraph(model), image_features, prompt),
    }
    for name, (module, fixed_inputs, dynamic_inputs) in graphs.items():
        float_file = get_graph_path(directory, name, FLOAT)
        _export_graph(module, fixed_inputs, dynamic_inputs, float_file)
        if name in QUANTISED:
            quantise = _quantise_in_blocks if name == "encoder" else _quantise_dynamically
            logging.disable(logging.WARNING)  # The quantisers log a line per node.
            try:
                quantise(float_file, get_graph_path(directory, name, INT8))
            finally:
                logging.disable(logging.NOTSET)


def _export_graph(
    module: nn.Module,
    fixed_inputs: dict[str, Tensor],
    dynamic_inputs: dict[str, Tensor],
    file: Path,
) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The tracer warns about each constant shape.
        torch.onnx.export(
            module.eval(),
            (*fixed_inputs.values(), *dynamic_inputs.values()),
            file,
            input_names=[*fixed_inputs, *dynamic_inputs],
            dynamic_axes={name: {0: f"{name}_count"} for name in dynamic_inputs},
            opset_version=20,
            dynamo=False,  # The newer exporter writes source paths into the model.
        )


def _quantise_dynamically(float_file: Path, file: Path) -> None:
    """Activation scales are computed at run time, so no calibration images are needed."""
    # reduce_range: 8-bit weights overflow on CPUs without VNNI.
    quantize_dynamic(float_file, file, ["MatMul"], per_channel=True, reduce_range=True)


def _quantise_in_blocks(float_file: Path, file: Path) -> None:
    """Slower, but the encoder's outliers make a per-tensor scale inaccurate."""
    quantiser = MatMulNBitsQuantizer(
        str(float_file), bits=8, is_symmetric=True, accuracy_level=INT8_ARITHMETIC
    )
    quantiser.process()
    quantiser.model.save_model_to_file(str(file))
