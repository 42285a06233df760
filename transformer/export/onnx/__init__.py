"""ONNX export: convert the MINDIR graphs operator by operator, and run them with ONNX Runtime."""
