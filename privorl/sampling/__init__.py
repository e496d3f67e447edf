"""Draws from a model, which it never changes."""
