"""The operations that take most of the time, in one portable form and in faster forms.

A `Portable` kernel uses standard MindSpore operators, and runs on every device and in exports. A
`Fused` kernel calls the C++ in csrc/ on a CPU. The other kernels call Ascend operators. The
`Backend` from runtime/backend.py says which kernels a model uses.
"""
