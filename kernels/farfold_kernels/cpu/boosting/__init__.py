"""Least-squares gradient boosting of shallow trees, with exact splits."""
