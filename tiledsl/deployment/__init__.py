"""Tuning and export, and the files that they leave with the user."""
