"""Prediction maps, their reliability layers, their totals, and comparisons between maps."""
