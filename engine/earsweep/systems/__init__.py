"""Measure systems outside a sweep, alone or against each other: score files, template files and runs."""
