"""The update rules that need more than one rank's slice of a weight."""
