"""The whole method. Only the curator sees the sensitive data, and all else is post-processing."""

from privorl.config import Config
from privorl.data.episodes import Episodes
from privorl.method.analyses import measure_analyses
from privorl.method.budget import freeze_plan
from privorl.method.calibration import calibrate
from privorl.method.encoding.measure import complete_encoding, with_declarations
from privorl.method.marginals import match_marginals
from privorl.method.pretraining import learn_public, learn_rollouts
from privorl.method.rules import keep_rules
from privorl.method.tables.match import match_tables
from privorl.method.tables.measure import measure_tables
from privorl.method.training import finetune
from privorl.method.warm_start import best_samples, fit_world, world_rollouts
from privorl.model.generator import Featurizer, Generator
from privorl.model.random import Random
from privorl.privacy.curator import Curator
from privorl.sampling.output import Trained


def train(curator: Curator, config: Config, public: Episodes | None, random: Random) -> Trained:
    public = public if config.pretraining else None
    run = freeze_plan(curator, config, public.steps if public else 0, random)
    encoding = complete_encoding(curator, config)
    model = learn_public(run, Generator(Featurizer(encoding, run.config, curator.device)), public)

    world = fit_world(run, encoding)
    tables = measure_tables(run, encoding, lambda: best_samples(run, world, model))
    rollouts = world_rollouts(run, world, encoding, tables)
    model, teacher = learn_rollouts(run, model, rollouts, public)
    model = finetune(run, model, teacher)

    pilot = match_marginals(run, model)
    tables = match_tables(run, pilot, tables, rollouts)
    model = keep_rules(run, pilot.model)
    estimates = measure_analyses(run, model)
    model, calibration = calibrate(run, model, estimates)
    declared = with_declarations(model.featurizer.encoding, curator.declared)
    return Trained(model.copy(declared), tables, calibration, estimates)
