"""Complete detectors, their checkpoints and their ONNX export."""
