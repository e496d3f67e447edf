"""The results as a verdict, as JSON and as a page with plots."""
