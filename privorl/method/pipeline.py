"""The whole method. Only the curator sees the sensitive data, and all else is post-processing."""

from functools import partial

from privorl.config import Config
from privorl.data.episodes import Episodes
from privorl.method.budget import check_selection, divide_budget, settle_sizes
from privorl.method.calibration import calibrate
from privorl.method.encoding.measure import complete_encoding, with_declarations
from privorl.method.marginals import match_marginals, measure_marginals
from privorl.method.pretraining import pretrain
from privorl.method.rejection import spare_steps, train_discriminator
from privorl.method.rules import keep_rules
from privorl.method.training import finetune
from privorl.method.warm_start import world_rollouts
from privorl.model.generator import Featurizer, Generator
from privorl.model.random import Random
from privorl.privacy.curator import Curator
from privorl.sampling.rollout import Trained


def train(curator: Curator, config: Config, public: Episodes | None, random: Random) -> Trained:
    public = public if config.pretraining else None
    public_steps = public.steps if public else 0
    curator.select(partial(divide_budget, config=config, public=public_steps))
    check_selection(curator)
    config = settle_sizes(curator, config, public_steps)
    encoding = complete_encoding(curator, config.level)
    model = Generator(Featurizer(encoding, config, curator.device))

    rollouts = world_rollouts(curator, encoding, config)
    teacher = pretrain(model, public, rollouts, random, curator.checkpoints)
    finetune(model, curator, teacher, random)
    marginals = measure_marginals(model, curator)
    synthetic_states = match_marginals(model, marginals, random, curator.checkpoints, "corrected")

    discriminator = None
    if curator.plan.has("critic"):
        discriminator = train_discriminator(curator, model.featurizer, synthetic_states)
        if discriminator is None and (steps := spare_steps(curator)):
            finetune(model, curator, teacher, random, "critic", steps)
            match_marginals(model, marginals, random, curator.checkpoints, "corrected-again")

    keep_rules(model, curator, random)
    calibration = calibrate(model, curator, random)
    encoding = with_declarations(model.featurizer.encoding, curator.declared)
    model.featurizer = Featurizer(encoding, config, curator.device)
    return Trained(model, discriminator, calibration)
