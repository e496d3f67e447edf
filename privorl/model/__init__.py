"""The stored model: codecs, networks and EDM."""
