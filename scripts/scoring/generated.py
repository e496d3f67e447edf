"""Generated tables, whose truths are known. Their schemas are in configs/schemas."""

import numpy as np
import pandas as pd
from scipy.special import expit


def make_trial(people: int = 3000) -> pd.DataFrame:
    """A randomised trial. The drug lowers the score by 2, or by 5 in carriers, and attacks by 40%."""
    rng, weeks = np.random.default_rng(0), np.array([0, 2, 4, 8, 12, 24])
    table = pd.DataFrame(
        {
            "patient": np.arange(people),
            "arm": rng.choice(["drug", "placebo"], people),
            "carrier": rng.random(people) < 0.08,
            "site": rng.choice(list("ABCDE"), people, p=[0.5, 0.25, 0.15, 0.07, 0.03]),
            "age": rng.normal(55, 12, people).clip(18, 90).round(),
            "level": rng.normal(0, 3, people),
            "frailty": rng.gamma(1, 1, people),
        }
    )
    table = table.loc[table.index.repeat(np.minimum(rng.geometric(0.07, people), len(weeks)))]
    table = table.assign(week=weeks[table.groupby("patient").cumcount()]).reset_index(drop=True)
    drug, rows = table.arm == "drug", len(table)
    score = 20 + table.level + 0.1 * (table.age - 55) - 0.1 * table.week - drug * (2 + 3 * table.carrier)
    table["score"] = (score + rng.normal(0, 3, rows)).round(1)
    table["attacks"] = rng.poisson(3 * table.frailty * np.where(drug, 0.6, 1))
    table["drug_cost"] = (rng.lognormal(3, 0.8, rows) + 20 * drug).round(2)
    table["care_cost"] = (rng.lognormal(3, 0.5, rows) * (1 + table.attacks)).round(2)
    table["cost"] = (table.drug_cost + table.care_cost).round(2)
    return table.drop(columns=["level", "frailty"])


def make_learners(people: int = 1000, trials: int = 80) -> pd.DataFrame:
    """Q-learners who differ in rate, sharpness and stickiness, on two arms whose chances swap at times."""
    rng, everyone = np.random.default_rng(0), np.arange(people)
    rate, sharpness = rng.beta(3, 5, people), rng.lognormal(1.2, 0.4, people)
    stickiness = rng.normal(0.4, 0.8, people)
    values, better, last_arm = np.full((people, 2), 0.5), rng.integers(2, size=people), np.zeros(people)
    rows = []
    for trial in range(trials):
        log_odds = sharpness * (values[:, 1] - values[:, 0]) + stickiness * last_arm
        choice = (rng.random(people) < expit(log_odds)).astype(int)
        reward = (rng.random(people) < np.where(choice == better, 0.7, 0.3)).astype(int)
        rows.append(
            pd.DataFrame({"participant": everyone, "trial": trial, "choice": choice, "reward": reward})
        )
        values[everyone, choice] += rate * (reward - values[everyone, choice])
        better, last_arm = better ^ (rng.random(people) < 0.04), 2 * choice - 1
    return pd.concat(rows).sort_values(["participant", "trial"], ignore_index=True)


def make_course(people: int = 2000, weeks: int = 16) -> pd.DataFrame:
    """Students who differ in ability and diligence, and drop out after poor marks.

    An hour of study adds 1.5 to this week's mark and 0.8 to the next, and a tutor adds 4.
    """
    rng = np.random.default_rng(1)
    ability, diligence = rng.normal(0, 8, people), rng.normal(1.3, 0.4, people)
    working, liking = rng.random(people) < 0.3, rng.normal(-1.5, 1.2, people)
    stress, hours_before, enrolled = rng.normal(0, 1, people), np.zeros(people), np.ones(people, bool)
    rows = []
    for week in range(1, weeks + 1):
        stress = 0.7 * stress + rng.normal(0, 0.7, people)
        hours = rng.lognormal(diligence - 0.3 * working + 0.1 * stress, 0.3).round(1)
        tutor = rng.random(people) < expit(liking + 0.5 * stress)
        mark = 50 + ability + 1.5 * hours + 0.8 * hours_before + 4 * tutor - 2 * stress
        mark = (mark + rng.normal(0, 5, people)).clip(0, 100).round()
        left = rng.random(people) < expit(-4 - (mark - 60) / 10)
        table = {"student": np.arange(people), "week": week, "working": working, "stress": stress.round(2)}
        table |= {"hours": hours, "tutor": tutor, "mark": mark.astype(int), "left": left.astype(int)}
        rows.append(pd.DataFrame(table)[enrolled])
        hours_before, enrolled = hours, enrolled & ~left
    return pd.concat(rows).sort_values(["student", "week"], ignore_index=True)


def make_rides(people: int = 5000, days: int = 90) -> pd.DataFrame:
    """Hired rides, logged by the day. Riders differ in how often and how far they go, and in their vehicle.

    Members ride twice as often, and a fifth of the rides are followed by another on the same day.
    """
    rng = np.random.default_rng(2)
    member = rng.random(people) < 0.25
    outings = 1 + rng.poisson(rng.lognormal(0.7, 1.0, people) * (1 + member))
    rider = np.repeat(np.arange(people), outings)
    table = pd.DataFrame(
        {"rider": rider, "day": rng.integers(days, size=len(rider)), "member": member[rider]}
    )
    table = table.loc[table.index.repeat(rng.geometric(0.8, len(table)))]
    table = table.sort_values(["rider", "day"], ignore_index=True)
    tastes = rng.dirichlet([1.0, 0.6, 0.3], people)[table.rider].cumsum(1)
    vehicle = (tastes[:, :2] < rng.random((len(table), 1))).sum(1)
    table["vehicle"] = np.array(["bike", "scooter", "car"])[vehicle]
    reach = rng.normal(0, 0.5, people)[table.rider]
    table["fare"] = rng.lognormal(np.array([1.0, 1.4, 2.6])[vehicle] + reach, 0.5).round(2)
    return table


def make_claims(people: int = 4000, codes: int = 300) -> pd.DataFrame:
    """Visits to a hospital, with many diagnoses, most of them rare. Half repeat the patient's last one.

    Each diagnosis has a usual treatment, which seven visits in ten get.
    """
    rng = np.random.default_rng(3)
    patient = np.repeat(np.arange(people), np.minimum(rng.geometric(0.18, people), 20))
    table, rows = pd.DataFrame({"patient": patient}), len(patient)
    table["visit"] = table.groupby("patient").cumcount()
    table["region"] = np.array(list("ABCDEFGH"))[_ranked(8, people, rng)][patient]
    is_new = (table.visit == 0) | (rng.random(rows) < 0.5)
    code = pd.Series(_ranked(codes, rows, rng)).where(is_new).ffill().astype(int)
    treatment = np.where(rng.random(rows) < 0.7, code % 12, _ranked(12, rows, rng))
    table["diagnosis"] = code
    table["treatment"] = np.array(list("abcdefghijkl"))[treatment]
    table["cost"] = rng.lognormal(4 + 0.15 * treatment, 0.6).round(2)
    return table


def _ranked(values: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """By Zipf's law, the commonest first."""
    chances = 1 / np.arange(1, values + 1)
    return rng.choice(values, count, p=chances / chances.sum())
