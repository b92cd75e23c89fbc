"""Checking labels box by box: verdicts on the models' boxes, and likely mistakes among the human ones."""
