"""Loops over attempts."""
