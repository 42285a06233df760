"""Evaluate a model on test sets, and on suites of translation and in-context tasks."""
