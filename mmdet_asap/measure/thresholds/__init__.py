"""Chooses a score threshold for each class from results and their annotations."""
