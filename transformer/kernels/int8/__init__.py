"""Matmuls and look-ups on int8 weight matrices, for inference graphs.

A weight-only matmul keeps its input in the compute type. A W8A8 matmul also rounds each row of its
input to int8, and multiplies integers. Each has an Ascend kernel and a portable one. In shapes, N
is tokens, K is inputs and M is outputs.
"""
