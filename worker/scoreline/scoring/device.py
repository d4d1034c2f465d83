"""Select the inference device, and open onnxruntime sessions that are verified to use it."""

import io
import logging
import os
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from scoreline.errors import DeviceError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

log = logging.getLogger(__name__)

DEVICES = ("auto", "cpu", "cuda")
# The `location` of external initializers inside a graph. The manifest names the file, which a cascade renames.
WEIGHTS_LOCATION = "weights.bin"

_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_CUDA_FIX = "Check the NVIDIA driver, run `pip install 'onnxruntime-gpu[cuda,cudnn]'`, or use --device cpu."
_CUDA_OPTIONS = {
    # Several processes share a GPU, so none reserves more memory than it needs.
    "arena_extend_strategy": "kSameAsRequested",
    # Each new input width would otherwise start a search for the fastest convolution.
    "cudnn_conv_algo_search": "HEURISTIC",
    # TF32 rounds enough to move scores between devices.
    "use_tf32": "0",
    # Flash (1), memory-efficient (2) and unfused (16) attention. TensorRT's kernels vary with the longest window.
    "sdpa_kernel": "19",
}
_DEVICE_DIRECTORY = Path("/dev")
# An ONNX model of one node, y = x + x, on one float.
_PROBE_GRAPH = bytes.fromhex(
    "08083a350a0e0a01780a017812017922034164641201705a0f0a0178120a0a08080112"
    "040a020801620f0a0179120a0a08080112040a02080142040a001011"
)


class DeviceSelection(NamedTuple):
    device: str  # "cpu" or "cuda"
    warning: str | None = None  # why "auto" selected the CPU on a machine with a GPU


def select_device(requested: str) -> DeviceSelection:
    """CUDA does not survive a fork, so call this in a process that will not fork scorers."""
    if requested not in DEVICES:
        raise DeviceError(f"Unknown device {requested!r}. Choose one of: {', '.join(DEVICES)}.")
    if requested == "cpu":
        return DeviceSelection("cpu")
    try:
        _probe_cuda()
    except DeviceError as error:
        if requested == "cuda":
            raise
        return DeviceSelection("cpu", f"An NVIDIA GPU is present but is not used. {error}" if _has_gpu() else None)
    return DeviceSelection("cuda")


def choose_device(requested: str) -> str:
    """Return the device of `select_device`, and log its warning."""
    device, warning = select_device(requested)
    if warning:
        log.warning("%s", warning)
    return device


def open_session(
    graph_bytes: bytes, device: str, threads: int, *, arena: bool = False, weights: bytes | None = None
) -> InferenceSession:
    """Open an ONNX graph and its external `weights`, given as bytes so that the model id covers all that is read.

    An arena avoids a page fault per 4 KB of activations, but never releases its peak allocation.
    """
    import onnxruntime

    if device not in ("cpu", "cuda"):
        raise DeviceError(f"device must be 'cpu' or 'cuda', not {device!r}.")
    if device == "cuda" and _CUDA not in onnxruntime.get_available_providers():
        raise DeviceError(
            "This build of onnxruntime has no CUDA. Run `pip uninstall onnxruntime onnxruntime-gpu`, then "
            "`pip install 'onnxruntime-gpu[cuda,cudnn]'` (with both installed, CUDA is hidden), or use --device cpu."
        )
    if device == "cuda" and (failure := _preload_cuda_libraries()):
        raise DeviceError(f"onnxruntime could not load a CUDA library ({failure}). {_CUDA_FIX}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4  # failures raise exceptions, so logging them is redundant
    options.enable_cpu_mem_arena = arena
    options.enable_mem_pattern = False  # patterns are cached per input shape, and shapes rarely repeat
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if weights is not None:
        options.add_external_initializers_from_files_in_memory([WEIGHTS_LOCATION], [weights], [len(weights)])
    providers = [(_CUDA, _CUDA_OPTIONS), _CPU] if device == "cuda" else [_CPU]
    # On a CPU, these fused kernels are slower than the ones that they replace.
    disabled_optimizers = ["SkipLayerNormFusion", "BiasGeluFusion"] if device == "cpu" else []
    session = onnxruntime.InferenceSession(
        graph_bytes, options, providers=providers, enable_fallback=False, disabled_optimizers=disabled_optimizers
    )
    if device == "cuda" and _CUDA not in session.get_providers():
        raise DeviceError(f"onnxruntime could not start CUDA. {_CUDA_FIX}")
    return session


@cache
def _preload_cuda_libraries() -> str | None:
    """Load the libraries that pip installed, which are not on the linker's path. Return the first failure, if any."""
    import onnxruntime

    with redirect_stdout(io.StringIO()) as output:  # failures are printed, and standard output may carry results
        onnxruntime.preload_dlls()
    return next((line for line in output.getvalue().splitlines() if line.startswith("Failed to load lib")), None)


def _has_gpu() -> bool:
    """Check the driver's device files. Initializing CUDA would be slower, and would not survive a fork."""
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and any(_DEVICE_DIRECTORY.glob("nvidia[0-9]*"))


def _probe_cuda() -> None:
    import numpy as np

    try:
        open_session(_PROBE_GRAPH, "cuda", threads=1).run(None, {"x": np.ones(1, np.float32)})
    except DeviceError:
        raise
    except Exception as error:  # onnxruntime's errors have no common base
        raise DeviceError(f"CUDA could not run a model ({' '.join(str(error).split())}). {_CUDA_FIX}") from error
