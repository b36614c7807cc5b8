"""From a checkpoint to the GGUF, ONNX or MLX model that ships, with each runtime's own tools."""
