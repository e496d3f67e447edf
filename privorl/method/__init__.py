"""The mechanisms that make a model. `pipeline.py` puts them in order."""
