"""The `code_evaluation` task, and the contained process in which generated code runs."""
