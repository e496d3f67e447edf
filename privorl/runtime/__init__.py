"""Plumbing that knows nothing of the method: ranks, progress, stored records and atomic files."""
