"""From a checkpoint to a GGUF, with llama.cpp's own converter and quantizer."""
