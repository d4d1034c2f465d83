"""Training, export and evaluation of scoreline models."""

# Importing `scoreline` disables onnxruntime's telemetry.
from scoreline.telemetry import disable_hugging_face_telemetry

disable_hugging_face_telemetry()
