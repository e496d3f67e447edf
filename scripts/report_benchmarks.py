"""Rewrites the tables and pictures of docs/benchmarks.md and the README from the files in data/."""

import argparse
import re
from pathlib import Path

from reporting.ablations import ablation_table
from reporting.panels import panel_parts
from reporting.pictures import draw_curve, draw_paths
from reporting.published import Published
from reporting.studies import study_parts
from reporting.utility import utility_parts
from scoring import ROOT
from scoring.store import read_published
from studies.results import read_results

PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")
BLOCK = re.compile(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)


def filled(text: str, present: Published) -> str:
    """With each marked block as the files in data/ give it."""
    parts = utility_parts(present) | panel_parts(present) | study_parts(read_results())
    parts["ablations"] = ablation_table(present)
    return BLOCK.sub(lambda block: f"<!-- {block[1]} -->\n{parts[block[1]]}\n<!-- end -->", text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work",
        type=Path,
        default=ROOT / "runs" / "scorecard",
        help="the scorecard's, for the picture of paths",
    )
    options = parser.parse_args()
    present = Published.present(read_published())
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8"), present), encoding="utf-8")
    draw_curve(present)
    draw_paths(present, options.work)


if __name__ == "__main__":
    main()
