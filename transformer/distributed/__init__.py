"""Process groups and collectives, such as the all-reduce, for jobs with several ranks."""
