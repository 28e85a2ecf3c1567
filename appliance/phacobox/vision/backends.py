"""The runtimes that can run the segmentation network, behind one interface."""

import importlib.metadata
import importlib.util
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import numpy as np

CUDA = "CUDAExecutionProvider"


class InferenceBackend(Protocol):
    name: str

    def infer(self, rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Prototypes and cells for one uint8 image. Thread-safe.

        The arrays are valid until the same thread calls again.
        """


class OpenVinoBackend:
    name = "openvino"

    def __init__(self, model: Path, callers: int, threads: int) -> None:
        self._core = import_openvino().Core()
        self._model = self._core.read_model(model)
        self._settings = {
            "NUM_STREAMS": callers,
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": "f32",  # for the few layers that are not int8
            "ENABLE_CPU_PINNING": False,  # the decoder and the recorder share these cores
        }
        self._get_compiled_model = lru_cache(maxsize=4)(self._compile_model)
        self._startup_lock = threading.Lock()
        self._thread_state = threading.local()

    def infer(self, rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if getattr(self._thread_state, "shape", None) == rgb.shape:
            return self._run_request(rgb)
        # Serialise first calls: OpenVINO's bindings deadlock if two threads initialise them.
        with self._startup_lock:
            self._thread_state.request = self._get_compiled_model(rgb.shape).create_infer_request()
            self._thread_state.shape = rgb.shape
            return self._run_request(rgb)

    def _run_request(self, rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        request = self._thread_state.request
        outputs = request.infer([rgb[None]], share_inputs=True, share_outputs=True)
        return outputs[0][0], outputs[1][0]

    def _compile_model(self, shape: tuple[int, ...]) -> Any:
        model = self._model.clone()
        model.reshape([1, *shape])  # fixed shapes run about twice as fast
        return self._core.compile_model(model, "CPU", self._settings)


class OnnxRuntimeBackend:
    def __init__(self, model: Path, callers: int, threads: int) -> None:
        self._session = open_session(model, max(threads // callers, 1))
        provider = self._session.get_providers()[0]
        self.name = f"onnxruntime-{provider.removesuffix('ExecutionProvider').lower()}"

    def infer(self, rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        prototypes, cells = self._session.run(None, {"rgb": rgb[None]})
        return prototypes[0], cells[0]


BACKENDS: dict[str, Callable[[Path, int, int], InferenceBackend]] = {
    "openvino": OpenVinoBackend,
    "onnxruntime": OnnxRuntimeBackend,
}


def list_backends() -> list[str]:
    """Return the installed backends, fastest first."""
    installed = [name for name in BACKENDS if importlib.util.find_spec(name)]
    has_gpu_build = any(importlib.metadata.distributions(name="onnxruntime-gpu"))
    return installed[::-1] if has_gpu_build else installed


def open_session(model: Path, threads: int) -> Any:
    """Use CUDA or the CPU, never the Azure provider, which is remote.

    TensorRT accepts only signed symmetric int8, and its engine builds exceed the watchdog timeout.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [CUDA] if has_cuda() else []
    return onnxruntime.InferenceSession(model, options, [*providers, "CPUExecutionProvider"])


def has_cuda() -> bool:
    import onnxruntime

    return CUDA in onnxruntime.get_available_providers()


def import_openvino() -> ModuleType:
    # Its model converter, unused here, starts the analytics client on import.
    sys.modules.setdefault("openvino.tools.ovc", None)  # type: ignore[arg-type]
    return importlib.import_module("openvino")
