"""Runs one of the studies behind the docs' figures. `study.py NAME --help` describes it."""

import argparse
import runpy
import sys

STUDIES = ("analyses", "audit", "fqe", "functional-noise", "scale", "sites", "tables")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=STUDIES)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the study's own")
    options = parser.parse_args()
    sys.argv = [f"study.py {options.name}", *options.arguments]
    runpy.run_module(f"studies.{options.name.replace('-', '_')}", run_name="__main__")
