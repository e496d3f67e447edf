"""The whole method. Only the curator sees the sensitive data, and all else is post-processing."""

from functools import partial

from privorl.config import Config
from privorl.data.episodes import Episodes
from privorl.estimation.budget import check_selection, divide_budget
from privorl.estimation.encoding import estimate_encoding
from privorl.estimation.marginals import match_marginals
from privorl.estimation.rejection import train_discriminator
from privorl.estimation.training import finetune, pretrain
from privorl.models.generator import Featurizer, Generator
from privorl.models.random import Random
from privorl.models.rollout import Trained
from privorl.privacy.curator import Curator


def train(curator: Curator, config: Config, public: Episodes | None, random: Random) -> Trained:
    curator.select(partial(divide_budget, config=config))
    check_selection(curator)
    featurizer = Featurizer(estimate_encoding(curator), config, curator.device)
    model = Generator(featurizer)

    pretrained = public is not None and config.pretraining > 0
    if public is not None and pretrained:
        pretrain(model, public, random, curator.checkpoints)
    finetune(model, curator, pretrained, random)
    synthetic_states = match_marginals(model, curator, random)

    if not curator.plan.has("critic"):
        return Trained(model)
    return Trained(model, train_discriminator(curator, featurizer, synthetic_states))
