"""A run's warnings are on quality, and a reader must not take one for a warning on privacy."""


def headed(warning: str) -> str:
    return f"Note on quality: {warning}"
