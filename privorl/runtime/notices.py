"""A run's warnings are of two kinds, and a reader must not take one on quality for one on privacy."""


def on_guarantee(warning: str) -> bool:
    """Labels store both kinds in one list, so a warning on the guarantee starts with the term at fault."""
    return warning.startswith(("ε", "δ"))


def headed(warning: str) -> str:
    return f"{'Warning on the guarantee' if on_guarantee(warning) else 'Note on quality'}: {warning}"
