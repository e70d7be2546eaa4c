"""Metrics from score counts, confidence intervals, and the search for the best fusion."""
