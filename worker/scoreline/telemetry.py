"""Disable the telemetry that dependencies enable by default. Child processes inherit the environment variables."""

import os
import sys


def disable_onnxruntime_telemetry() -> None:
    """Prevent onnxruntime from storing a device ID and uploading events. Call this before it is imported."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # onnxruntime reads the variable once, on import, and queues its ProcessInfo event then. If the application has
    # already imported it, only the later events, which describe models and sessions, can be suppressed.
    if onnxruntime := sys.modules.get("onnxruntime"):
        onnxruntime.disable_telemetry_events()


def disable_hugging_face_telemetry() -> None:
    """Limit the requests of huggingface_hub, hf_xet and transformers to downloading the requested model."""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # huggingface_hub copies the variable into a constant on import. All three libraries read that constant per request.
    if constants := sys.modules.get("huggingface_hub.constants"):
        vars(constants)["HF_HUB_DISABLE_TELEMETRY"] = True
    # Otherwise, loading a model with no safetensors weights asks a hosted service to add them in a pull request.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
