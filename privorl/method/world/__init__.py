"""The world model: small regressions whose rollouts teach the diffusion model."""
