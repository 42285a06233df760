"""This package holds the metrics writer, the loggers, the progress bar and the HTML report."""
