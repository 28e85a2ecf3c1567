"""Cross-layer equalisation and bias correction of a float ONNX model, before quantisation.

All channels of a tensor share one int8 scale, so channels with a large range cost the others their
precision. Scaling a channel down, and its consumers' weights up, leaves the function unchanged.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

EQUALISATION_EXPONENT = 0.6  # Chosen on validation frames.
WEIGHT_LEVELS = 64  # On each side of zero, as ONNX Runtime rounds 7-bit weights.
TensorConsumer = tuple[onnx.NodeProto, int]  # A convolution, and the tensor's first input channel.


def equalise_channels(model: onnx.ModelProto, images: Iterable[np.ndarray]) -> None:
    graph = _OnnxGraph(model)
    peaks, means = _measure_channel_statistics(model, images)
    convolutions = [node for node in model.graph.node if node.op_type == "Conv"]
    input_means = {node.name: means[node.input[0]].copy() for node in convolutions}
    for producers, tensors in graph.find_scale_groups():
        consumers = [
            consumer for tensor in tensors for consumer in graph.find_consumers(tensor, peaks)
        ]
        if not consumers:
            continue
        peak = np.max([peaks[tensor] for tensor in tensors if tensor in peaks], axis=0)
        peak = np.maximum(peak, 0.25 * np.median(peak[peak > 0]))
        # A depthwise consumer has a scale per channel; a dense one shares its scales.
        exponent = (
            1.0
            if all(graph.is_depthwise(consumer) for consumer, _ in consumers)
            else EQUALISATION_EXPONENT
        )
        gain = peak**-exponent
        for producer in producers:
            graph.values[producer.input[1]] *= gain[:, None, None, None]
            graph.values[producer.input[2]] *= gain
        for consumer, first in consumers:
            weights, channels = graph.values[consumer.input[1]], slice(first, first + len(gain))
            by_input = weights if graph.is_depthwise(consumer) else weights.swapaxes(0, 1)
            by_input[channels] /= gain[:, None, None, None]
            input_means[consumer.name][channels] *= gain
    for node in convolutions:
        weights, mean = graph.values[node.input[1]], input_means[node.name]
        step = np.abs(weights).max(axis=(1, 2, 3), keepdims=True) / WEIGHT_LEVELS + 1e-12
        error = (np.round(weights / step) * step - weights).sum(axis=(2, 3))
        if not graph.is_output(node):
            shift = error[:, 0] * mean if graph.is_depthwise(node) else error @ mean
            graph.values[node.input[2]] -= shift
    graph.store_initialisers()


class _OnnxGraph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        self.values = {v.name: numpy_helper.to_array(v).copy() for v in model.graph.initializer}
        self._users = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self._users[name].append(node)

    def is_depthwise(self, node: onnx.NodeProto) -> bool:
        return bool(self.values[node.input[1]].shape[1] == 1)

    def is_output(self, node: onnx.NodeProto) -> bool:
        return bool(self._users[node.output[0]][0].op_type == "Transpose")

    def find_scale_groups(self) -> list[tuple[list[onnx.NodeProto], list[str]]]:
        """Tensors that must be scaled together, and their producers. An Add joins groups."""
        groups: list[tuple[list[onnx.NodeProto], list[str]]] = []
        for node in self._graph.node:
            if node.op_type == "Conv":
                groups.append(([node], [node.output[0]]))
            elif node.op_type in ("Relu", "Add"):
                first, *others = (s for s in groups if set(s[1]) & set(node.input))
                first[1].append(node.output[0])
                for other in others:
                    first[0].extend(other[0])
                    first[1].extend(other[1])
                    groups.remove(other)
        return groups

    def find_consumers(
        self, tensor: str, peaks: dict[str, np.ndarray], first: int = 0
    ) -> list[TensorConsumer]:
        found: list[TensorConsumer] = []
        for user in self._users[tensor]:
            if user.op_type == "Conv":
                found.append((user, first))
            elif user.op_type in ("Resize", "Concat"):
                before = user.input[: list(user.input).index(tensor)]
                offset = first + sum(len(peaks[name]) for name in before)
                found += self.find_consumers(user.output[0], peaks, offset)
        return found

    def store_initialisers(self) -> None:
        for value in self._graph.initializer:
            value.CopyFrom(numpy_helper.from_array(self.values[value.name], value.name))


def _measure_channel_statistics(
    model: onnx.ModelProto, images: Iterable[np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return each channel's 90th-percentile peak and its mean, by tensor name."""
    nodes = model.graph.node
    names = {node.input[0] for node in nodes if node.op_type in ("Conv", "Resize")}
    names |= {name for node in nodes if node.op_type == "Concat" for name in node.input}
    tapped = onnx.ModelProto()
    tapped.CopyFrom(model)
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(names))
    session = onnxruntime.InferenceSession(
        tapped.SerializeToString(), None, ["CPUExecutionProvider"]
    )
    peaks, means = defaultdict(list), defaultdict(list)
    for image in images:
        for name, (values,) in zip(
            sorted(names), session.run(sorted(names), {"rgb": image}), strict=True
        ):
            peaks[name].append(np.abs(values).max(axis=(1, 2)))
            means[name].append(values.mean(axis=(1, 2)))
    return (
        {name: np.quantile(rows, 0.9, axis=0) for name, rows in peaks.items()},
        {name: np.mean(rows, axis=0) for name, rows in means.items()},
    )
