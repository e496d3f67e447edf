"""d3rlpy's Decision Transformer, trained on windows of episodes and run on several episodes at once."""

import numpy as np
import torch

from privorl.evaluation.agents.actions import DiscreteActions
from privorl.evaluation.agents.inputs import TrainingSet
from privorl.evaluation.agents.learners import build, d3rlpy, decaying_adam, encoder
from privorl.evaluation.features import moments

CONTEXT = 8
BATCH = 64
LAYERS = 2
LEARNING_RATE = 2e-3
# It is asked for a return this high among those of its own training data.
TARGET_QUANTILE = 0.95


class DecisionTransformer:
    def __init__(self, training: TrainingSet) -> None:
        data, rows, updates = training.episodes, training.rows, training.updates
        self.features, self.codec = training.features, training.codec
        self.discrete = isinstance(self.codec, DiscreteActions)
        self.longest = int(data.lengths.max())
        episode = np.repeat(np.arange(len(data)), data.lengths)[rows]
        before = np.concatenate([[0], np.cumsum(np.nan_to_num(data.rewards), dtype=np.float64)])
        to_go = before[data.offsets[episode + 1]] - before[rows]
        self.target = float(np.quantile(np.diff(before[data.offsets]), TARGET_QUANTILE))
        self.mean, self.deviation = moments(to_go)
        columns = training.observations, training.actions, self._scaled(to_go), rows - data.offsets[episode]
        self.blank_action = np.zeros_like(training.actions[0])
        self.impl = build(self._config(training), training)
        self._fit([torch.from_numpy(column) for column in columns], torch.from_numpy(episode), updates)
        self.history: list[list[np.ndarray]] = []

    def _scaled(self, to_go: np.ndarray) -> np.ndarray:
        return ((to_go - self.mean) / self.deviation).astype(np.float32)[:, None]

    def _config(self, training: TrainingSet) -> object:
        shared = {
            "context_size": CONTEXT,
            "max_timestep": self.longest,
            "num_layers": LAYERS,
            "num_heads": 1,
            "learning_rate": LEARNING_RATE,
            "encoder_factory": encoder(training),
            "position_encoding_type": d3rlpy.PositionEncodingType.SIMPLE,
            **dict.fromkeys(("attn_dropout", "resid_dropout", "embed_dropout"), 0.0),
        }
        if self.discrete:
            # This one sets its own rate, from the steps it has seen.
            seen = training.updates * BATCH * CONTEXT
            return d3rlpy.algos.DiscreteDecisionTransformerConfig(
                optim_factory=d3rlpy.optimizers.AdamFactory(),
                warmup_tokens=seen // 50,
                final_tokens=seen,
                **shared,
            )
        return d3rlpy.algos.DecisionTransformerConfig(optim_factory=decaying_adam(training.updates), **shared)

    def _fit(self, columns: list[torch.Tensor], episode: torch.Tensor, updates: int) -> None:
        for step in range(updates):
            last = torch.randint(len(episode), (BATCH, 1))
            window = last + torch.arange(1 - CONTEXT, 1)
            present = (window >= 0) & (episode[window.clamp(min=0)] == episode[last])
            observations, actions, to_go, times = (
                column[window.clamp(min=0)] * (present if column.ndim == 1 else present[..., None])
                for column in columns
            )
            batch = d3rlpy.torch_utility.TorchTrajectoryMiniBatch(
                observations=observations,
                actions=actions,
                returns_to_go=to_go,
                timesteps=times,
                masks=present.float(),
                device="cpu:0",
                # The loss reads neither of these.
                rewards=to_go,
                terminals=to_go,
            )
            self.impl.inner_update(batch, step)

    def __call__(self, observations: np.ndarray, rewards: np.ndarray | None) -> np.ndarray:
        count = len(observations)
        if rewards is None:
            self.to_go, self.time, self.history = np.full(count, self.target), 0, []
        else:
            self.to_go, self.time = self.to_go - rewards, self.time + 1
        # The action is not known yet; attention is causal, so the blank is never read.
        now = [
            self.features(observations),
            np.tile(self.blank_action, (count, 1)),
            self._scaled(self.to_go),
            np.full(count, min(self.time, self.longest - 1)),
            np.ones(count, np.float32),
        ]
        self.history = [*self.history[1 - CONTEXT :], now]
        padding = [[np.zeros_like(part) for part in now]] * (CONTEXT - len(self.history))
        *inputs, present = (
            torch.from_numpy(np.stack(part, 1)) for part in zip(*padding, *self.history, strict=True)
        )
        with torch.no_grad():
            output = self.impl.modules.transformer(*inputs, 1 - present)
        chosen = output[1][:, -1].argmax(1, keepdim=True) if self.discrete else output[:, -1]
        now[1] = chosen.float().numpy()
        return self.codec.decode(chosen).numpy()
