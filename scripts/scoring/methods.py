"""Synthesizers that are no setting of privorl: baselines, a peer, and parts of the method alone."""

from pathlib import Path

import baselines

import privorl
from privorl.data.episodes import Episodes, concatenate
from privorl.errors import InputError
from privorl.run.folder import Run
from privorl.sources import save
from scoring.cells import Cell, panel_files, real_data, source
from scoring.panels import PANELS

METHODS = (*baselines.METHODS, "mostlyai", "world-model-only", "public-only")
DELTAS = {"transition": 1e-8, "trajectory": 1e-6}
# The peer's noise must be set from its steps beforehand. These keep a run within about five CPU minutes.
PEER_STEPS = {"nlswork": 240, "trial": 700, "psid": 450, "muscatine": 900}


def check_method(method: str, cell: Cell) -> None:
    """Refuses a cell whose guarantee the method does not give, or whose data it cannot take."""
    level = "transition" if method in baselines.METHODS and method != "dp-transformer" else "trajectory"
    if method != "public-only" and cell.level != level:
        raise InputError(f"{method} works at {level} level, so it cannot run {cell.name}.")
    if method == "mostlyai":
        fits, wanted = cell.task in PEER_STEPS, ", ".join(PEER_STEPS)
    elif method == "world-model-only":
        fits, wanted = cell.task not in PANELS and not cell.public, "a task with no public data"
    else:
        fits, wanted = bool(cell.public), "a maze with public data"
    if not fits:
        raise InputError(f"{method} cannot run {cell.name}. Choose {wanted}.")


def output(cell: Cell, folder: Path) -> Path:
    return folder / ("synthetic.csv" if cell.task in PANELS else "synthetic.hdf5")


def synthesize(method: str, cell: Cell, seed: int, folder: Path, work: Path) -> dict[str, float]:
    """Writes `output(cell, folder)`, and gives whatever the method says of its own run."""
    target = output(cell, folder)
    target.unlink(missing_ok=True)
    if method == "mostlyai":
        return _peer(cell, target, work)

    if method == "world-model-only":
        data = _world_model_only(cell, seed)
    elif method == "public-only":
        data = _public_only(cell, folder)
    else:
        public = concatenate([privorl.load(name) for name in cell.public])
        data = baselines.synthesize(
            method, real_data(cell.task), public, cell.epsilon, DELTAS[cell.level], seed
        )
    save(data, target)
    return {}


def _peer(cell: Cell, target: Path, work: Path) -> dict[str, float]:
    from baselines import peer_mostlyai

    settings = peer_mostlyai.Settings(eps=cell.epsilon, steps=PEER_STEPS[cell.task])
    table, spent = peer_mostlyai.synthesize(*panel_files(cell.task, work), settings, work / "peer-mostlyai")
    table.to_csv(target, index=False)
    return {"epsilon_spent": spent["epsilon"], "cpu_seconds": spent["cpu_seconds"]}


def _public_only(cell: Cell, folder: Path) -> Episodes:
    """The model as it was after pre-training on public data."""
    options = {"level": cell.level, "eps": cell.epsilon, "public": list(cell.public)}
    run = Run(privorl.synthesize(source(cell.task), **options, out=folder / "run", resume=True))
    drawn = run.public_only(run.label.episodes)
    assert drawn is not None
    return drawn


def _world_model_only(cell: Cell, seed: int) -> Episodes:
    """The world model's own rollouts. It also gets the budget that every later stage would have had."""
    from privorl.config import make_config
    from privorl.data.layout import Layout
    from privorl.method.budget import allocate
    from privorl.method.encoding.measure import LAWS, LENGTHS, RANGES, complete_encoding
    from privorl.method.mechanism import Context, Problem
    from privorl.method.planning import Allocation, calibrated
    from privorl.method.tables import TABLES
    from privorl.method.tables.measure import measure_tables
    from privorl.method.warm_start import WORLD, best_samples, fit_world, matched_rollouts
    from privorl.model.generator import Featurizer, Generator
    from privorl.model.random import Seeded
    from privorl.privacy.curator import Curator
    from privorl.privacy.plan import Budget, Gaussian
    from privorl.runtime.checkpoints import Checkpoints
    from privorl.runtime.cluster import Cluster

    config, earlier = make_config("trajectory"), [each.name for each in (RANGES, LENGTHS, LAWS, TABLES)]

    def divide(count: int, layout: Layout, budget: Budget) -> list[Gaussian]:
        kept = [a for a in allocate(Problem(count, layout, budget, config)) if a.name in earlier]
        rest = Allocation(name=WORLD.name, share=1 - sum(a.share for a in kept))
        return calibrated(layout, budget, [*kept, rest])

    budget = Budget(unit="trajectory", epsilon=cell.epsilon, delta=DELTAS["trajectory"])
    curator = Curator(real_data(cell.task), budget, Checkpoints(None, Cluster()))
    curator.select(divide)
    run, encoding = Context(curator, config, Seeded(seed)), complete_encoding(curator, config)
    world, untrained = fit_world(run, encoding), Generator(Featurizer(encoding, config))
    assert world is not None
    tables = measure_tables(run, encoding, lambda: best_samples(run, world, untrained))
    return matched_rollouts(world(), tables, config, curator.count)[0]
