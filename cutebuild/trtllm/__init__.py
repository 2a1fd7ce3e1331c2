"""TensorRT-LLM's GemmOptions as a request, and its tensors as operands."""
