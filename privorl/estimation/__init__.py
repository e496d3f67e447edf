"""Queries for the curator, and what is made of their noisy answers."""
