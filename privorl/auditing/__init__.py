"""`audit`: attacks on the real trainer, beside controls that the attacks must catch. It saves no model.

A package named `audit` would hide the public function of that name.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from privorl.auditing.canaries import audit_canaries
from privorl.auditing.membership import FEWEST_UNITS, STEPS, audit_membership
from privorl.auditing.result import Audit
from privorl.auditing.sums import audit_sums
from privorl.config import named_data
from privorl.data.options import Options
from privorl.errors import InputError
from privorl.method.budget import divide_budget
from privorl.privacy.curator import Curator
from privorl.privacy.units import Units
from privorl.run.job import check_whole, prepare
from privorl.run.sample import MOST_SEED
from privorl.runtime.checkpoints import Checkpoints
from privorl.runtime.cluster import Cluster, choose_device
from privorl.runtime.progress import say
from privorl.runtime.threads import sleeping_threads
from privorl.tasks import DEFAULT_TASK


def audit(
    data: Any = None,
    *,
    level: str,
    eps: float,
    delta: float | None = None,
    schema: Any = None,
    ends: str | int | None = None,
    finals: str | None = None,
    actions: str | None = None,
    precision: int | None = None,
    person: str | None = None,
    names: str | None = None,
    shifted: str | None = None,
    config: Any = None,
    steps: int | None = None,
    seed: int | None = None,
    device: str = "auto",
) -> Audit:
    """Tests the guarantee empirically, as `privorl audit` does. The result is not private."""
    if eps == math.inf:
        raise InputError("--eps inf makes no claim to audit. Give the ε of your run, such as 1 or 10.")
    check_whole("seed", seed, 0, MOST_SEED)
    cluster = Cluster(device=choose_device(device))
    if data is None and named_data(config)[0] is None:
        data = DEFAULT_TASK
        say(f"No DATA given, so this uses the built-in {data}.")
    options = Options.among(locals())
    job = prepare(data, level, eps, delta, None, schema, options, config, steps)
    units, budget = Units(job.data, job.budget.unit), job.budget
    curator = Curator(job.data, budget, Checkpoints(None, cluster))
    curator.select(partial(divide_budget, config=job.config))

    random, membership = np.random.default_rng(seed), None
    with torch.random.fork_rng(devices=[]), sleeping_threads():
        if len(units) >= FEWEST_UNITS:
            membership = audit_membership(job.data, curator, job.config, int(steps or STEPS), random)
        canary = audit_canaries(curator.plan, random, cluster)
    return Audit(
        level=job.config.level,
        unit=budget.unit,
        epsilon=budget.epsilon,
        delta=budget.delta,
        canary=canary,
        sums=audit_sums(random),
        membership=membership,
    )
