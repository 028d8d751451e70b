"""Ballast from Python. Importing this needs nothing but the standard library."""

from ballast._version import __version__

__all__ = ["__version__"]
