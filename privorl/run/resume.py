"""Checks a stopped run's checkpoints before any of them is used."""

import math

from privorl.data.episodes import ARRAYS
from privorl.data.layout import Layout
from privorl.models.encoding import Encoding
from privorl.models.generator import Featurizer, Generator
from privorl.privacy.plan import Plan, total_epsilon
from privorl.privacy.selection import Selection
from privorl.run.job import Job
from privorl.runtime.checkpoints import Checkpoints, Shapes, Tensors

# Format 1 was accounted with Opacus, which can understate ε below this δ.
TINY_DELTA = 1e-10


def check_checkpoints(saved: Checkpoints, job: Job) -> None:
    """A file of format 2 has a checksum and names its place. One of format 1 has to fit the run."""
    selection, encoding = saved.load_record("census", Selection), saved.load_record("encoding", Encoding)
    if selection and not (_fits(selection.plan, job) and _alike(selection.layout, job.data.layout)):
        raise saved.unfit("census")
    if encoding and not _alike(encoding.layout, job.data.layout):
        raise saved.unfit("encoding")
    for name in saved.names():
        found = saved.load(name) or {}
        if saved.is_format_1(name):
            if encoding is None or len(encoding.scales) != len(encoding.layout.columns):
                raise saved.unfit("encoding")
            _check_format_1(saved, name, found, encoding, job)


def true_plan(plan: Plan) -> Plan:
    """With today's bound on ε, if that is above the one that the run began with."""
    if plan.epsilon is None:
        return plan
    return plan.model_copy(update={"epsilon": max(plan.epsilon, total_epsilon(plan.mechanisms, plan.delta))})


def _fits(plan: Plan, job: Job) -> bool:
    epsilon = (plan if plan.delta < TINY_DELTA else true_plan(plan)).epsilon
    within = math.isinf(job.budget.epsilon) if epsilon is None else epsilon <= job.budget.epsilon
    return within and (plan.unit, plan.delta) == (job.budget.unit, job.budget.delta)


def _alike(one: Layout, other: Layout) -> bool:
    return [column.name for column in one.columns] == [column.name for column in other.columns]


def _check_format_1(saved: Checkpoints, name: str, found: Tensors, encoding: Encoding, job: Job) -> None:
    """The curator and the trainers check the shapes of their own files."""
    states, actions = len(encoding.layout.observations), len(encoding.layout.actions)
    shapes: Shapes = {key: tensor.shape for key, tensor in found.items()}
    if name in ("pretrained", "corrected"):
        weights = Generator(Featurizer(encoding, job.config)).state_dict()
        shapes = {key: tensor.shape for key, tensor in weights.items()}
        shapes |= {"pilot": (*_shape(found, "pilot")[:1], states)} if name == "corrected" else {}
    elif name.startswith("samples-"):
        steps, episodes = int(found["lengths"].sum()) if "lengths" in found else 0, _shape(found, "lengths")
        rows = [(steps, states), (steps, actions), (steps,), (steps, states), *[episodes] * 3]
        shapes = {**dict(zip(ARRAYS, rows, strict=True)), "forced": ()}
    saved.check_shapes(name, found, shapes)
    # Only in rows of data does NaN stand for a missing value.
    rows_of_data = ("pilot", "observations", "actions", "next_observations")
    if not all((x.isfinite() | (x.isnan() & (key in rows_of_data))).all() for key, x in found.items()):
        raise saved.unfit(name)


def _shape(found: Tensors, key: str) -> tuple[int, ...]:
    return found[key].shape if key in found else ()
