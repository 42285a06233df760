"""This package holds the optimizer, its update rules and the learning-rate schedules."""
