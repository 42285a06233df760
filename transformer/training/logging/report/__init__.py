"""This package writes `report.html`, a single file that shows the results of training runs.

It does not import MindSpore.
"""
