"""The processes of a job with several ranks, and the collectives between them."""
