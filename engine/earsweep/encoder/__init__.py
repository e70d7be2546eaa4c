"""The learned projection, the encoder folder and ONNX."""
