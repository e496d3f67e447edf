"""Rules that the noisy vote finds, from a pilot that breaks them. The noise is seeded."""

import numpy as np
import pandas as pd
import pytest
import toy
from test_broken_rules import CLINIC, clinic

import privorl
from privorl.method.pool import Pool
from privorl.method.rules import RuleSettings, find_rules
from privorl.model.encoding import Encoding, Scale


def vote(real, pilot, schema, **tuned):
    real, pilot = (privorl.load(table, schema) for table in (real, pilot))
    encoding = Encoding(layout=real.layout, scales=(Scale(),) * len(real.layout.columns))
    pool = Pool(toy.curator(real, "person", noise=0.5, count=len(real)), "rules")
    return find_rules(pool, encoding, pilot, True, RuleSettings(**tuned))


def test_dates_quotes_and_weights_give_rules_that_fresh_real_rows_keep(seeded_noise):
    found = vote(clinic(0), clinic(1, broken=True), CLINIC).rules
    expected = {
        "stay == (`left on` - `in`)",
        "eaten <= served",
        """not (ward == "St Mary's" and vent == 'yes')""",
    }
    assert expected <= set(found) and any("2.5 * served" in rule for rule in found)
    checks = privorl.load(clinic(2), CLINIC | {"rules": found}).checks
    assert len(checks) == len(found) and max(check.rows for check in checks) < 0.01 * len(clinic(2))


def test_a_sum_is_solved_for_the_column_that_gives_it_whole_weights(seeded_noise):
    def ages(seed, error):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame({"id": range(3000), "years": rng.integers(0, 9, 3000)})
        table = table.assign(extra=rng.integers(0, 12, 3000), a=rng.random(3000))
        return table.assign(months=12 * table.years + table.extra + rng.integers(-error, error + 1, 3000))

    whole = {name: {"type": "integer"} for name in ("years", "extra", "months")}
    schema = {"person": "id", "observations": whole, "actions": {"a": {}}}
    assert "months == 12 * years + extra" in vote(ages(0, 0), ages(1, 5), schema).rules
    assert vote(ages(0, 0), ages(1, 5), schema, margin=1000).rules == ()


@pytest.mark.parametrize("step", ["7D", "MS"])
def test_a_regular_step_between_dates_is_found(step, seeded_noise):
    def visits(seed, late):
        rng, dates = np.random.default_rng(seed), pd.date_range("2001-01-01", periods=400, freq=step)
        day = dates[(rng.integers(0, 390, (1000, 1)) + np.arange(4)).ravel()]
        day += pd.to_timedelta(late * (rng.random(4000) < 0.3), "D")
        return pd.DataFrame({"id": np.arange(4000) // 4, "day": day, "a": rng.random(4000)})

    grid = vote(visits(0, 0), visits(1, 2), {"person": "id", "time": "day", "actions": {"a": {}}}).times
    days = (visits(2, 0).day - pd.Timestamp("1970-01-01")).dt.days.to_numpy(float)
    assert grid.allows(days).mean() > 0.95 and not grid.allows(days + 2).any()
