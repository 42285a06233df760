"""The HTTP server that `mindseq serve` runs."""
