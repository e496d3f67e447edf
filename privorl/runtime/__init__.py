"""Plumbing that knows nothing of the method: ranks, progress, the allocator and atomic files."""
