"""The method in memory, with no ledger and no release. It is for data that is already public."""

import torch

from privorl.data.episodes import Episodes, concatenate
from privorl.method import pipeline
from privorl.model.random import Seeded
from privorl.privacy.curator import Curator
from privorl.privacy.plan import Plan
from privorl.run.job import Job
from privorl.run.sample import default_size
from privorl.runtime.checkpoints import Checkpoints
from privorl.runtime.cluster import Cluster
from privorl.runtime.sites import ALONE, Sites
from privorl.runtime.threads import sleeping_threads
from privorl.sampling.output import released
from privorl.sampling.sampler import chunk_size


def trial(
    job: Job, seed: int, device: torch.device, sites: Sites = ALONE, most: float = float("inf")
) -> tuple[Episodes, Plan]:
    """The data that a run would release, up to `most` episodes or transitions, and its plan."""
    curator = Curator(job.data, job.budget, Checkpoints(None, Cluster(device=device), sites=sites))
    random = Seeded(seed, 0, device=device)
    with torch.random.fork_rng(devices=[]), sleeping_threads():
        torch.default_generator.manual_seed(seed)
        trained = pipeline.train(curator, job.config, job.public, random)
        size = int(
            min(default_size(curator.count, trained.model.featurizer.encoding, job.config.level), most)
        )
        each = chunk_size(trained.model)
        chunks = [
            released(trained, min(each, size - first), random).episodes for first in range(0, size, each)
        ]
    return concatenate(chunks), curator.plan
