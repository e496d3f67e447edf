"""The diffusion model as a source of steps."""

from dataclasses import replace

import torch
from torch import Tensor

from privorl.data.rows import CONTINUES, TRUNCATES
from privorl.model.conditional import draw
from privorl.model.generator import Generator
from privorl.model.random import Random
from privorl.sampling.drawing import Starts, decode_step
from privorl.sampling.hazards import HazardFit, ending_at_limit, hazards
from privorl.sampling.lanes import Lanes, Steps
from privorl.sampling.loop import Fragment, Source


class ModelSource(Source):
    def __init__(
        self, model: Generator, count: int, random: Random, starts: Starts, fit: HazardFit | None = None
    ) -> None:
        """With `fit`, endings follow the offsets that it fits on the way, and not the model's own."""
        featurizer = model.featurizer
        encoding, self.horizon = featurizer.encoding, featurizer.config.horizon
        self.model, self.random, self._starts, self.fit = model, random, starts, fit
        self.offsets = fit.offsets if fit else model.hazard_offsets
        self.possible = hazards(encoding.lengths).to(featurizer.device) > 0
        self.ending = ending_at_limit(encoding.lengths)
        # Drawn once, so that a rejected last step is redrawn as a last step.
        self.uniforms = random.uniform(len(encoding.lengths), count)
        static = [column.static for column in encoding.layout.actions]
        self.static = torch.tensor(static, dtype=torch.bool, device=featurizer.device)

    def starts(self, count: int) -> Tensor:
        return self._starts(count)

    def propose(self, lanes: Lanes, batch: Tensor) -> Fragment:
        values, classes = self.draw(lanes, batch)

        def fragment(position: int, rows: Tensor) -> Steps:
            steps = self.decode(lanes, batch[rows], values[rows, position], classes[rows, position])
            return replace(steps, rows=rows)

        return fragment

    def draw(self, lanes: Lanes, batch: Tensor) -> tuple[Tensor, Tensor]:
        time, going = lanes.time[batch], torch.ones_like(batch, dtype=torch.bool)

        def pick_end(position: int, logits: Tensor) -> Tensor:
            now = (time + position).clamp(max=lanes.longest - 1)
            if self.fit and going.any():
                self.fit(int(now[0]), logits[going])
            possible = self.possible[now]
            # A second chance to end after each rewind would shorten episodes.
            possible[:, 1:] &= (now >= lanes.furthest[batch])[:, None]
            logits = (logits + self.offsets[now]).masked_fill(~possible, -torch.inf)
            ends = self.within_limit(lanes, batch, now, draw(logits, self.uniforms[now, batch]))
            going.logical_and_(ends == CONTINUES)
            return ends

        return self.model.draw_steps(lanes.state(batch), lanes.history(batch), self.random, pick_end)

    def within_limit(self, lanes: Lanes, batch: Tensor, time: Tensor, ends: Tensor) -> Tensor:
        ending = torch.where(lanes.cut[batch], TRUNCATES, self.ending)
        return torch.where((time >= lanes.limit[batch]) & (ends == CONTINUES), ending, ends)

    def decode(self, lanes: Lanes, batch: Tensor, values: Tensor, classes: Tensor) -> Steps:
        time = lanes.time[batch]
        action, reward, after = decode_step(self.model, lanes.state(batch), values, classes)
        action = torch.where(self.static & (time[:, None] > 0), lanes.actions[time, batch], action)
        return Steps(batch, action, reward, after, classes[:, 0], torch.full_like(batch, -1))
