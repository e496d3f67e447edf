"""The parts of scorecard.py."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
