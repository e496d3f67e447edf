"""Plain-text forms of the results that are dictionaries."""

from typing import Any

from privorl.text import printable

SHOWN_COLUMNS = 12


def inspection(found: dict[str, Any]) -> str:
    from privorl.data.episodes import Check

    lengths = found["lengths"]
    lines = [f"Format: {found['format']}"]
    if found["people"] is not None:
        lines.append(f"People: {found['people']:,}")
    lines += [
        f"Episodes: {found['episodes']:,}, of which {found['terminated']:,} terminated",
        f"Steps: {found['steps']:,}, from {lengths['min']:,} to {lengths['max']:,} an episode",
    ]
    for part in ("observations", "actions"):
        columns = found[part]
        lines.append(f"{part.capitalize()}: {len(columns)}")
        lines += [f"  {_column(column)}" for column in columns[:SHOWN_COLUMNS]]
        lines += [f"  and {len(columns) - SHOWN_COLUMNS} more (see --json)"] * (len(columns) > SHOWN_COLUMNS)
    lines += [f"Reading, {key}: {words}" for key, words in found["reading"].items() if key != "format"]
    checks = [str(Check(**check)) for check in found["checks"]]
    lines += [*checks, *(f"Note: {note}" for note in found["notes"] if note not in checks)]
    lines += [f"Ambiguous: {found['ambiguity']}"] * bool(found["ambiguity"])
    # Names and notes quote the user's file, which must not steer the terminal.
    return "\n".join(map(printable, lines))


def _column(column: dict[str, Any]) -> str:
    facts = [column["kind"]]
    if column["kind"] == "category":
        facts.append(
            f"{column['categories']} values" + ("" if column.get("declared", True) else " (undeclared)")
        )
    facts += [f"{word} {column[key]:g}" for word, key in (("from", "low"), ("to", "high")) if key in column]
    facts += [f"{column['decimals']} decimals"] if "decimals" in column else []
    facts += [flag for flag in ("missing", "static", "hidden") if column.get(flag)]
    return f"{column['name']}: {', '.join(facts)}"


def spending(report: dict[str, Any]) -> str:
    limits, spent = report["limits"], report["spent"]
    lines = [f"Ledger: {report['ledger']}"]
    for symbol, name in (("ε", "epsilon"), ("δ", "delta")):
        limit = (
            "no limit"
            if limits[name] is None
            else f"limit {limits[name]:g}, {report['remaining'][name]:g} left"
        )
        lines.append(f"{symbol}: {_amount(spent[name])} spent, {limit}")
    lines += [f"Required unit: {limits['unit']}"] * bool(limits["unit"])
    if report["renyi_order"]:
        lines.append(f"Accounting: Rényi, at order {report['renyi_order']}")
    if report["more_runs"] is not None:
        lines.append(f"More runs like the last one that fit: {report['more_runs']:,}")
    for run in report["runs"]:
        state = "" if run["finished"] else " (unfinished)"
        terms = f"ε = {_amount(run['epsilon'])}, δ = {run['delta']:g}, {run['unit']}"
        lines.append(f"  {run['started']}  {terms}  {run['description']}{state}")
    return "\n".join([*lines, *report["notes"]])


def _amount(value: float | None) -> str:
    return "inf" if value is None else f"{value:g}"
