"""A memory guardian for machine-learning jobs."""

from memwarden._native import __version__

__all__ = ["__version__"]
