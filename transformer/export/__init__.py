"""Writing, verifying and running exports: MINDIR, MindSpore Lite and ONNX."""
