"""Runs the pipeline for a user: checks the request, charges the ledger, and writes the release."""
