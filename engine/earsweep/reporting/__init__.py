"""Turns metrics into plots, tables and one HTML page."""
