"""Measures the audit into data/audit.csv and rewrites the tables in docs/audit.md.

Cases that the file already holds are skipped. Delete a row, or the file, to measure again.
"""

import argparse
import csv
import re
import time

from scoring import ROOT

import privorl
from privorl.runtime.files import replacing

RESULTS, PAGE = ROOT / "data" / "audit.csv", ROOT / "docs" / "audit.md"
TABLES = re.compile(r"<!-- tables -->.*<!-- end of tables -->", re.DOTALL)
CLINIC = {
    "person": "patient",
    "time": "date",
    "reward": "reward",
    "terminated": "done",
    "observations": {"site": {"type": "category"}, "age": {}, "marker": {"missing": True}},
    "actions": {"dose": {}},
}
CASES = [
    ("maze-medium", "transition", "1"),
    ("maze-medium", "transition", "10"),
    ("maze-medium", "trajectory", "1"),
    ("maze-medium", "trajectory", "10"),
    ("clinic.csv", "trajectory", "1"),
    ("clinic.csv", "trajectory", "10"),
]
CONTROLS = {
    "no_noise": "no noise",
    "quarter_noise": "a quarter of the noise",
    "per_fragment": "clipping per fragment",
}
RATES = ("10%", "1%", "0.1%")
Row = dict[str, str]


def measure(name: str, level: str, eps: str) -> Row:
    data = privorl.load(ROOT / "data" / name, CLINIC) if name.endswith(".csv") else privorl.load(name)
    start = time.process_time()
    result = privorl.audit(data, level=level, eps=float(eps), seed=0)
    canary, membership = result.canary, result.membership
    assert membership is not None
    row = {
        "data": name,
        "level": level,
        "eps": eps,
        "unit": result.unit,
        "delta": result.delta,
        **canary.mechanism.model_dump(exclude={"name", "kind"}),
        "canaries": canary.canaries,
        "claim": canary.claim,
        "real": canary.real.epsilon,
        **{column: canary.controls[control].epsilon for column, control in CONTROLS.items()},
        "members": membership.members,
        "non_members": membership.non_members,
    }
    for model, attack in (("private", membership.private), ("non_private", membership.non_private)):
        row |= {f"{model}_tpr_{rate}": attack.true_positive_rates[rate] for rate in RATES}
        row[f"{model}_auc"] = attack.auc
    row |= {"verdict": result.verdict, "cpu_seconds": round(time.process_time() - start)}
    return {k: "" if v is None else f"{v:.5g}" if isinstance(v, float) else str(v) for k, v in row.items()}


def tables(rows: list[Row]) -> str:
    def table(header: list[str], body: list[list[str]]) -> str:
        lines = [["Data", "Unit", "ε", *header], ["---"] * (3 + len(header))]
        lines += [
            [row["data"], row["unit"], row["eps"], *cells] for row, cells in zip(rows, body, strict=True)
        ]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def canary(row: Row) -> list[str]:
        plan = f"{float(row['noise_multiplier']):.2f}, {float(row['sample_rate']):.4f}, {row['steps']}"
        claim, bounds = float(row["claim"]), [float(row[column]) for column in CONTROLS]
        controls = [f"{bound:.2f}{'' if bound > claim else ' (missed)'}" for bound in bounds]
        real = f"**{float(row['real']):.2f}**"
        return [plan, f"{claim:.2f}", real, *controls, row["verdict"], row["cpu_seconds"]]

    def membership(row: Row) -> list[str]:
        cells = [f"{row['members']}, {row['non_members']}"]
        for model in ("private", "non_private"):
            rates = (row[f"{model}_tpr_{rate}"] for rate in RATES)
            cells.append(" / ".join(f"{100 * float(rate):.1f}" if rate else "n/a" for rate in rates))
            cells.append(f"{float(row[f'{model}_auc']):.2f}")
        return cells

    controls = [control.capitalize() for control in CONTROLS.values()]
    parts = [
        "<!-- tables -->",
        "Lower bounds on ε from the canaries, at 95% confidence. The verdict and time are the whole audit's.",
        table(
            ["Noise, rate, steps", "Claim", "Real trainer", *controls, "Verdict", "CPU s"],
            [canary(row) for row in rows],
        ),
        "Membership inference: the percentage of members found at 10% / 1% / 0.1% false positives.",
        table(["Members, others", "Private", "AUC", "No privacy", "AUC"], [membership(row) for row in rows]),
        "<!-- end of tables -->",
    ]
    return "\n\n".join(parts)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    saved = csv.DictReader(RESULTS.read_text().splitlines() if RESULTS.exists() else [])
    found = {(row["data"], row["level"], row["eps"]): row for row in saved}
    for case in CASES:
        if case not in found:
            found[case] = measure(*case)
            with replacing(RESULTS) as partial, partial.open("w", newline="") as file:
                writer = csv.DictWriter(file, list(found[case]), lineterminator="\n")
                writer.writeheader()
                writer.writerows(found.values())
    text = tables([found[case] for case in CASES])
    PAGE.write_text(TABLES.sub(lambda _: text, PAGE.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
