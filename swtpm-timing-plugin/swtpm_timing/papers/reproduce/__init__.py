"""Repeats published experiments, to set our figures beside theirs."""
