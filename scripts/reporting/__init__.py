"""The parts of report_benchmarks.py."""
