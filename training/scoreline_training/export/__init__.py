"""Export trained networks as ONNX graphs and model directories."""
