"""The same statistics of the real and the synthetic data. No agent is involved."""
