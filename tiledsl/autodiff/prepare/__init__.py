"""Rewrites the forward kernel into one with the same values, whose gradient is simpler."""
