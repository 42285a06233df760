"""This package holds the callbacks, which observe or control a training run.

The callbacks do not import MindSpore, so that their options can be checked before it is loaded.
"""
