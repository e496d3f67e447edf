"""Panels to benchmark on, and the answers that an analyst would seek in each."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression

from scoring.generated import make_claims, make_course, make_learners, make_rides, make_trial

Answers = dict[str, float]


@dataclass(frozen=True)
class Panel:
    # A file under PRIVORL_SAMPLES, or the function that generates the table.
    source: str | Callable[[], pd.DataFrame]
    answers: Callable[[pd.DataFrame], Answers]


def regress(table: pd.DataFrame, outcome: str, inputs: list[str], within: str | None = None) -> pd.Series:
    """Least squares on the complete rows, with a constant or with each person's means removed."""
    rows = table[[outcome, *inputs]].astype(float).dropna()
    rows -= rows.groupby(table[within]).transform("mean") if within else rows.mean()
    return pd.Series(np.linalg.lstsq(rows[inputs], rows[outcome])[0], inputs)


def _nlswork(table: pd.DataFrame) -> Answers:
    table, inputs = table.assign(black=table.race == 2), ["union", "ttl_exp", "tenure", "south", "not_smsa"]
    pooled = regress(table, "ln_wage", [*inputs, "grade", "black"])
    return {
        "Union effect on log wage, adjusted": pooled.union,
        "The same within people": regress(table, "ln_wage", inputs, "idcode").union,
        "Adjusted gap for Black women": pooled.black,
        "Share of rows after the last survey": (table.year > 88).mean(),
        "Share with age over 2 from year − birth year": (
            abs(table.year - table.birth_yr - table.age) > 2
        ).mean(),
        "Share both married and never married": ((table.msp == 1) & (table.nev_mar == 1)).mean(),
        "Rows a person": len(table) / table.idcode.nunique(),
    }


def _psid(table: pd.DataFrame) -> Answers:
    table = table.sort_values(["id", "year"]).assign(
        log_wage=np.log(table.wage.clip(lower=1)),
        member=table.union == "yes",
        woman=table.gender == "female",
        city=table.smsa == "yes",
    )
    pooled = regress(table, "log_wage", ["member", "woman", "city", "education", "experience", "year"])
    rises = table.groupby("id").experience.diff().dropna()
    return {
        "Union effect on log wage, adjusted": pooled.member,
        "Adjusted gap for women": pooled.woman,
        "Effect of a year of education": pooled.education,
        "Wage growth a year, within people": regress(table, "log_wage", ["year"], "id").year,
        "Share of rows outside the survey's years": 1 - table.year.between(1976, 1982).mean(),
        "Share where experience does not rise by 1": (rises != 1).mean(),
        "Rows a person": len(table) / table.id.nunique(),
    }


def _muscatine(table: pd.DataFrame) -> Answers:
    table = table.sort_values(["id", "occasion"]).assign(girl=table.gender == "F")
    table["before"] = table.groupby("id").numobese.shift()
    pooled = regress(table, "numobese", ["girl", "age"])
    repeated = table.obese.map({"yes": 1, "no": 0}).fillna(-1) == table.numobese.fillna(-1)
    return {
        "Share obese": table.numobese.mean(),
        "Adjusted gap for girls": pooled.girl,
        "Effect of having been obese before": regress(table, "numobese", ["before", "girl", "age"]).before,
        "Share where the two obesity columns differ": 1 - repeated.mean(),
        "Share with age out of step with the occasion": (
            table.age != table.base_age + 2 * table.occasion - 2
        ).mean(),
        "Rows a person": len(table) / table.id.nunique(),
    }


def _trial(table: pd.DataFrame) -> Answers:
    table = table.assign(drug=table.arm == "drug", carrier=table.carrier.astype(str).str.lower() == "true")
    inputs, attacks = ["drug", "age", "week"], table.groupby("drug").attacks.mean()
    return {
        "Effect on the score in non-carriers": regress(table[~table.carrier], "score", inputs).drug,
        "The same in carriers, 8% of people": regress(table[table.carrier], "score", inputs).drug,
        "Ratio of attacks": attacks.get(True, np.nan) / attacks.get(False, np.nan),
        "Share of visits with 10 attacks or more": (table.attacks >= 10).mean(),
        "Share of rows off the schedule": 1 - table.week.isin([0, 2, 4, 8, 12, 24]).mean(),
        "Share where costs do not add up": (
            abs(table.drug_cost + table.care_cost - table.cost) > 0.05
        ).mean(),
        "Rows a person": len(table) / table.patient.nunique(),
    }


def _stays(table: pd.DataFrame) -> pd.Series:
    """For each trial but a person's first, whether its choice is the one before."""
    before = table.groupby("participant").choice.shift()
    return (table.choice == before)[before.notna()]


def _learners(table: pd.DataFrame) -> Answers:
    table = table.sort_values(["participant", "trial"])
    stayed, won, weights = _stays(table), table.reward.shift() == 1, _weights_of_rewards(table)
    return {
        "Spread of stay rates between people": stayed.groupby(table.participant).mean().std(),
        "Weight of the last reward": weights[0],
        "Weight of the reward two trials back": weights[1],
        "Fitted Q-learning rate": _learning_rate(table),
        "Share who stay after a win": stayed[won].mean(),
        "Share who shift after a loss": 1 - stayed[~won].mean(),
    }


def _choices(table: pd.DataFrame) -> Answers:
    table = table.sort_values(["participant", "trial"])
    return {
        "Spread of stay rates between people": _stays(table).groupby(table.participant).mean().std(),
        "Weight of the reward two trials back": _weights_of_rewards(table)[1],
        "Fitted Q-learning rate": _learning_rate(table),
        "Arm 1's share in the last ten trials": table.choice[table.trial >= 90].mean(),
    }


def _weights_of_rewards(table: pd.DataFrame, lags: int = 5) -> np.ndarray:
    """From a logistic regression of the choice on the last rewards and choices, each signed by its arm."""
    arm = 2 * table.choice - 1
    history = [
        column.groupby(table.participant).shift(lag)
        for column in (arm * table.reward, arm)
        for lag in range(1, lags + 1)
    ]
    inputs = pd.concat(history, axis=1).dropna()
    unpenalised = LogisticRegression(C=np.inf).fit(inputs.to_numpy(), table.choice[inputs.index])
    return unpenalised.coef_[0, :lags]


def _learning_rate(table: pd.DataFrame) -> float:
    """Of one Q-learner for everybody, by maximum likelihood. Its values start at 0, and it likes to stay."""
    table = table.assign(turn=table.groupby("participant").cumcount())
    by_turn = table.pivot(index="turn", columns="participant", values=["choice", "reward"])
    choices, rewards = by_turn.choice.to_numpy(float), by_turn.reward.to_numpy(float)

    def loss(parameters: np.ndarray) -> float:
        rate, sharpness, stickiness = parameters
        values, last_arm, total = np.zeros((2, choices.shape[1])), 0, 0.0
        for choice, reward in zip(choices, rewards, strict=True):
            # Someone who has left has NaN for a choice, so adds no loss and learns nothing.
            arm = np.nan_to_num(2 * choice - 1)
            log_odds = sharpness * (values[1] - values[0]) + stickiness * last_arm
            total += np.logaddexp(0, -arm * log_odds)[arm != 0].sum()
            values += np.where([choice == 0, choice == 1], rate * (reward - values), 0)
            last_arm = arm
        return total / choices.shape[1]

    return minimize(loss, [0.3, 1, 0], bounds=[(0, 1), (None, None), (None, None)]).x[0]


def _cdnow(table: pd.DataFrame) -> Answers:
    table = table.assign(date=pd.to_datetime(table.date)).sort_values(["users_id", "date"])
    people, early = table.groupby("users_id"), table.date < "1997-10-01"
    before, after = (table.amt.where(rows, 0).groupby(table.users_id).sum() for rows in (early, ~early))
    return {
        "Share of people with three orders or more": (people.size() >= 3).mean(),
        "Revenue, millions of dollars": table.amt.sum() / 1e6,
        "Median gap between orders, days": people.date.diff().dt.days.median(),
        "99th percentile of a person's spend, dollars": people.amt.sum().quantile(0.99),
        "Correlation of spend before and from October 1997": before.corr(after),
    }


def _course(table: pd.DataFrame) -> Answers:
    table = table.sort_values(["student", "week"]).assign(log_hours=np.log(table.hours.clip(lower=0.1)))
    students = table.groupby("student")
    table["hours_before"] = students.hours.shift()
    within = regress(table, "mark", ["hours", "hours_before", "tutor", "stress"], "student")
    long = students.size() >= 8
    return {
        "Effect of an hour of study, within people": within.hours,
        "The same on the next week's mark": within.hours_before,
        "Effect of a tutor, within people": within.tutor,
        "Spread of mean marks between people": students.mark.mean()[long].std(),
        "Spread of mean log hours between people": students.log_hours.mean()[long].std(),
        "Spread of the use of tutors between people": students.tutor.mean()[long].std(),
        "Share who drop out": students.left.max().mean(),
        "Mean mark in the week of dropping out": table.mark[table.left == 1].mean(),
    }


def _rides(table: pd.DataFrame) -> Answers:
    table = table.sort_values(["rider", "day"], kind="stable")
    riders, early = table.groupby("rider"), table.day < 45
    gaps, rides, member = riders.day.diff().dropna(), riders.size(), riders.member.first()
    before, after = (rows.groupby(table.rider).sum() for rows in (early, ~early))
    return {
        "Rides a person": rides.mean(),
        "99th percentile of a person's rides": rides.quantile(0.99),
        "Ratio of rides, members to others": rides[member].mean() / rides[~member].mean(),
        "Share of rides on the day of the one before": (gaps == 0).mean(),
        "Median gap between rides, days": gaps.median(),
        "Share of rides on the vehicle of the one before": (table.vehicle == riders.vehicle.shift())[
            gaps.index
        ].mean(),
        "99th percentile of a person's fares": riders.fare.sum().quantile(0.99),
        "Correlation of rides in the two halves": before.corr(after),
    }


def _claims(table: pd.DataFrame) -> Answers:
    table, real = table.sort_values(["patient", "visit"]), make_claims()
    before = table.groupby("patient").diagnosis.shift()
    usual = real.groupby("diagnosis").treatment.agg(lambda given: given.mode()[0])

    def misplaced(column: str) -> float:
        """The total variation distance from the real rows."""
        ours, theirs = (rows[column].value_counts(normalize=True) for rows in (table, real))
        return ours.sub(theirs, fill_value=0).abs().sum() / 2

    return {
        "Share of diagnoses that are misplaced": misplaced("diagnosis"),
        "The same of treatments": misplaced("treatment"),
        "The same of regions": misplaced("region"),
        "Share of visits with the commonest diagnosis": (table.diagnosis == 0).mean(),
        "Share that repeat the last diagnosis": (table.diagnosis == before)[before.notna()].mean(),
        "Share with their diagnosis's usual treatment": (
            table.treatment == table.diagnosis.map(usual)
        ).mean(),
    }


PANELS = {
    "nlswork": Panel("nlswork/nlswork.csv", _nlswork),
    "trial": Panel(make_trial, _trial),
    "psid": Panel("psid/PSID7682.csv", _psid),
    "muscatine": Panel("muscatine/muscatine.csv", _muscatine),
    "choices": Panel("choices/choices.csv", _choices),
    "cdnow": Panel("cdnow/purchases.csv.gz", _cdnow),
    "learners": Panel(make_learners, _learners),
    # No default was chosen on these three.
    "claims": Panel(make_claims, _claims),
    "course": Panel(make_course, _course),
    "rides": Panel(make_rides, _rides),
}
