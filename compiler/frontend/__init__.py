"""From ONNX to the typed graph."""
