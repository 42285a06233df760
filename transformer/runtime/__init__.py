"""The device, the precision, the choice of kernels and the detection of overflows.

Only this package checks which chip is in use. Other code asks `Chip` or `Backend` what it can do.
"""
