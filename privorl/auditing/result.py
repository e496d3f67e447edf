"""What an audit found, and what follows from it."""

from typing import Any, Literal

from pydantic import BaseModel

from privorl.auditing.bound import CONFIDENCE, Bound
from privorl.config import Level
from privorl.privacy.plan import Gaussian, Unit

FORMAT = 1
RATES = {"10%": 0.1, "1%": 0.01, "0.1%": 0.001}
# The attack has succeeded when it finds this share of the members at 10% false positives, beyond chance.
CLEAR_SUCCESS = 0.3
NOT_PRIVATE = (
    "For the owner only: this report comes from the sensitive data, is not private and is not charged to any "
    "ledger. The audit's models were never saved."
)
_UNITS = {"transition": "transitions", "trajectory": "episodes", "person": "people"}


class CanaryAudit(BaseModel, frozen=True):
    mechanism: Gaussian
    # The ε of this mechanism alone. It is less than the run's, and so the stricter thing to test.
    claim: float
    canaries: int
    prior: float
    ceiling: float
    real: Bound
    controls: dict[str, Bound]

    def catches(self, bound: Bound) -> bool:
        return bound.epsilon > self.claim


class Attack(BaseModel, frozen=True):
    noise_multiplier: float
    true_positive_rates: dict[str, float | None]
    auc: float
    bound: Bound

    @property
    def succeeded(self) -> bool:
        return self.bound.epsilon > 0 and (self.true_positive_rates["10%"] or 0) >= CLEAR_SUCCESS


class MembershipAudit(BaseModel, frozen=True):
    members: int
    non_members: int
    member_steps: int
    width: int
    depth: int
    steps: int
    private: Attack
    non_private: Attack


class Audit(BaseModel, frozen=True):
    level: Level
    unit: Unit
    epsilon: float
    delta: float
    canary: CanaryAudit
    # For each kind of query.
    sums: dict[str, CanaryAudit] = {}
    # None when the data has too few units to split.
    membership: MembershipAudit | None

    @property
    def failures(self) -> list[str]:
        found = [("The canaries show", self.canary.real.epsilon, self.canary.claim)]
        found += [(f"The canaries in {kind} show", a.real.epsilon, a.claim) for kind, a in self.sums.items()]
        if self.membership:
            found.append(("Membership inference shows", self.membership.private.bound.epsilon, self.epsilon))
        return [
            f"{what} ε ≥ {bound:.2f}, above the claim of {claim:.2f}. Release nothing from this installation."
            for what, bound, claim in found
            if bound > claim
        ]

    @property
    def doubts(self) -> list[str]:
        """Each control that went unnoticed. The audit would miss that fault in the real trainer too."""
        canary = self.canary
        doubts = [
            f"The canaries did not catch a trainer with {name}."
            for name, bound in canary.controls.items()
            if not canary.catches(bound)
        ]
        doubts += [
            f"The canaries did not catch {kind} with {name}."
            for kind, audit in self.sums.items()
            for name, bound in audit.controls.items()
            if not audit.catches(bound)
        ]
        if canary.ceiling <= canary.claim:
            doubts.append(
                f"At these settings the canaries cannot show more than ε = {canary.ceiling:.2f}. "
                "Audit at a smaller --eps or --delta, or with more --steps."
            )
        if self.membership is None:
            doubts.append(f"There are too few {_UNITS[self.unit]} for membership inference.")
        elif not self.membership.non_private.succeeded:
            doubts.append(
                "Membership inference did not succeed on the model without privacy, so its result on the "
                "private one says nothing. More --steps help a model memorise."
            )
        return doubts

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def verdict(self) -> Literal["passed", "inconclusive", "failed"]:
        return "failed" if self.failures else "inconclusive" if self.doubts else "passed"

    def to_dict(self) -> dict[str, Any]:
        result = self.model_dump(mode="json")
        for audit, shown in (
            (self.canary, result["canary"]),
            *((a, result["sums"][k]) for k, a in self.sums.items()),
        ):
            for name, bound in audit.controls.items():
                shown["controls"][name]["caught"] = audit.catches(bound)
        if self.membership:
            result["membership"]["non_private"]["succeeded"] = self.membership.non_private.succeeded
        return {
            "format": FORMAT,
            "ok": self.ok,
            "verdict": self.verdict,
            "failures": self.failures,
            "doubts": self.doubts,
            "confidence": CONFIDENCE,
            **result,
            "note": NOT_PRIVATE,
        }

    def summary(self) -> str:
        m = self.canary.mechanism
        training = f"noise {m.noise_multiplier:.3g}, sample rate {m.sample_rate:.3g}, {m.steps:,} steps"
        sections = [
            [f"Audit of {self.level} level at ε = {self.epsilon:g}, δ = {self.delta:g}, unit: {self.unit}"],
            _canary_lines(self.canary, f"DP-SGD ({training})", "real trainer"),
            *(
                _canary_lines(a, f"{kind} in adaptive shares", "real curator")
                for kind, a in self.sums.items()
            ),
            _membership_lines(self.membership, self.unit) if self.membership else [],
            [f"Verdict: {self.verdict}.", *self.failures, *self.doubts, NOT_PRIVATE],
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _canary_lines(canary: CanaryAudit, through: str, real: str) -> list[str]:
    def line(name: str, bound: Bound, outcome: str) -> str:
        right = f"{bound.correct} of {bound.guesses}"
        return f"  {name:<32}{bound.epsilon:>7.2f}{right:>16}  {outcome}"

    return [
        f"{canary.canaries:,} canaries through {through}, whose own claim is ε = {canary.claim:.2f}",
        f"  {f'Lower bounds at {CONFIDENCE:.0%} confidence':<32}{'ε ≥':>7}{'right guesses':>16}",
        line(real, canary.real, f"{'ABOVE' if canary.catches(canary.real) else 'under'} the claim"),
        *(
            line(f"control: {name}", bound, "caught" if canary.catches(bound) else "NOT caught")
            for name, bound in canary.controls.items()
        ),
    ]


def _membership_lines(audit: MembershipAudit, unit: Unit) -> list[str]:
    def line(name: str, attack: Attack) -> str:
        rates = ("n/a" if rate is None else f"{rate:.1%}" for rate in attack.true_positive_rates.values())
        cells = [*rates, f"{attack.auc:.2f}", f"{attack.bound.epsilon:.2f}"]
        return f"  {name:<32}" + "".join(f"{cell:>8}" for cell in cells)

    return [
        f"Membership inference on {audit.members:,} {_UNITS[unit]} against {audit.non_members:,} others "
        f"(width {audit.width}, depth {audit.depth}, {audit.steps:,} steps)",
        f"  {'Found at false-positive rate':<32}" + "".join(f"{cell:>8}" for cell in (*RATES, "AUC", "ε ≥")),
        line("private model", audit.private),
        line("control: no privacy", audit.non_private),
        *(
            f"  Too few non-members to resolve {name}, which takes {round(1 / RATES[name]):,}."
            for name, rate in audit.private.true_positive_rates.items()
            if rate is None
        ),
    ]
