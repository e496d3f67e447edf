"""The scorecard as Markdown."""

import math
from collections.abc import Sequence

from scoring.comparison import ALL_CELLS, SHARE, CellResults, Line, cpu_seconds, real_score
from scoring.inference import CONFIDENCE


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def figure(value: float | None) -> str:
    """About three digits."""
    if value is None or math.isnan(value):
        return ""
    places = 3 if abs(value) < 1 else 2 if abs(value) < 10 else 1 if abs(value) < 100 else 0
    return f"{value:,.{places}f}".replace("-", "−") if value else "0"


def scorecard(names: Sequence[str], cells: Sequence[CellResults], lines: Sequence[Line]) -> str:
    """`names` are the sides'."""
    parts = [f"# Scorecard: {' against '.join(reversed(names))}"]
    if shares := [line for line in lines if line.measure == SHARE]:
        parts += ["## Agents' scores, in percent of the real data's", _shares(names, cells, shares)]
    for cell in cells:
        own = [line for line in lines if line.cell == cell.name and line.measure != SHARE]
        rows = [[_title(line, cell), figure(line.real), *_columns(line, len(names))] for line in own]
        header = ["Measure", "Real", *_header(names)]
        parts += [f"## {cell.name}", _releases(names, cell), table(header, rows)]
    if len(names) == 2:
        parts += ["## Verdict", *_verdict(lines)]
    return "\n\n".join(parts)


def _title(line: Line, cell: CellResults) -> str:
    lacking = sum(map(len, cell.sides)) - sum(map(len, line.sides))
    return f"{line.measure} (undefined in {lacking} release(s))" if lacking else line.measure


def _header(names: Sequence[str]) -> list[str]:
    sides = [f"{name}: mean (worst)" for name in names]
    return sides + [f"Difference, {CONFIDENCE:.0%} interval", "Verdict"] * (len(names) == 2)


def _columns(line: Line, sides: int) -> list[str]:
    means = [
        f"{figure(side.mean())} ({figure(line.worst(side))})" if len(side) else "" for side in line.sides
    ]
    if sides == 1:
        return means
    change = ""
    if line.difference:
        change = f"{figure(line.difference.estimate)} ± {figure(line.difference.margin)}"
        change += " in distance from the real" * (line.better == "nearer the real")
    return [*(means or ["", ""]), change, line.verdict]


def _shares(names: Sequence[str], cells: Sequence[CellResults], lines: Sequence[Line]) -> str:
    real = {cell.name: figure(real_score(cell)) for cell in cells if cell.score_steps} | {ALL_CELLS: ""}
    rows = []
    for line in lines:
        noise = [figure(line.noise.synthesis), figure(line.noise.agents)] if line.noise else ["", ""]
        rows.append([line.cell, real[line.cell], *_columns(line, len(names)), *noise])
    return table(["Cell", "Real score", *_header(names), "Noise of synthesis", "Noise of agents"], rows)


def _releases(names: Sequence[str], cell: CellResults) -> str:
    sentences = []
    for name, releases in zip(names, cell.sides, strict=True):
        seconds = cpu_seconds(releases)
        cost = f" of {seconds:.0f} CPU seconds" if seconds else ""
        sentences.append(f"{name}: {len(releases)} release(s){cost}.")
    return " ".join(sentences)


def _verdict(lines: Sequence[Line]) -> list[str]:
    tested = [line for line in lines if line.difference]
    if not tested:
        return ["Nothing was tested. A comparison needs two releases on each side."]
    real = [f"- {line.verdict}: {line.cell}, {line.measure}" for line in tested if line.is_real]
    unproven = sum(line.verdict.startswith("unproven") for line in tested)
    return [
        "\n".join(real) or "No gain or fall.",
        f"Of {len(tested)} differences, {unproven} are unproven: their own intervals leave out zero, "
        f"as about {1 - CONFIDENCE:.0%} do by chance. To settle one, run its cell with more --releases.",
    ]
