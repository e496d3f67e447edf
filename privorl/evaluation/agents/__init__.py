"""What an offline RL agent learns from the synthetic data, beside what it learns from the real data."""
