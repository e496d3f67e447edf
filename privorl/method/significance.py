"""The one rule that tells data from noise in a noisy sum."""

import numpy as np
from scipy.special import ndtri, softmax

# The chance that noise alone passes for data, in one family of sums that are judged together.
FALSE_ALARM = 1e-4
EM_ROUNDS = 100


def threshold(deviation: float, tests: int = 1) -> float:
    """Noise lifts any of `tests` empty sums above this with chance at most FALSE_ALARM (Bonferroni)."""
    return -deviation * float(ndtri(FALSE_ALARM / max(tests, 1)))


def beyond_noise(values: np.ndarray, deviation: float) -> np.ndarray:
    """Shrinks each column, so that of one which is mostly noise little is kept (James and Stein 1961)."""
    excess = max(len(values) - 2, 0) * deviation**2
    return values * (1 - excess / np.square(values).sum(0).clip(1e-30)).clip(0)


def posterior_means(values: np.ndarray, deviation: float) -> np.ndarray:
    """Shrinks noisy values by empirical Bayes, whether a few of them are large or many (Stephens 2017).

    The prior is a mixture of centred normals, which is fitted to the values by EM.
    """
    if not deviation or not len(values):
        return values
    variances = deviation**2 * (1 + np.r_[0, 4.0 ** np.arange(-1, 12)])
    likelihoods = softmax(-(values[:, None] ** 2 / variances + np.log(variances)) / 2, 1)
    shares = np.ones(len(variances))
    for _ in range(EM_ROUNDS):
        posterior = likelihoods * shares / (likelihoods @ shares)[:, None]
        shares = posterior.mean(0)
    return values * (posterior @ (1 - deviation**2 / variances))
