"""Runs transformers' own module for a model under Ballast's C++ engine."""
