"""Evaluate models on splits: held-out predictions, their scores, and intervals."""
