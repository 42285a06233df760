"""ONNX exports: the MINDIR graphs, translated operator by operator, and run by ONNX Runtime."""
