"""The settings under which agents and FQE use torch."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def one_fast_thread(seed: int) -> Iterator[None]:
    """Seeds torch and sets it up for small networks, then leaves the caller's settings as they were."""
    threads, validate = torch.get_num_threads(), torch.distributions.Distribution._validate_args
    torch.set_num_threads(1)
    # Adam's moments of dead units decay into denormals, which are many times slower.
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)
        torch.distributions.Distribution.set_default_validate_args(validate)
