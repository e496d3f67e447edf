"""Times whole training steps side by side: plain PyTorch, privorl, and Opacus in both of its modes.

Every contender samples its batch, encodes it, and runs the same model on the same number of rows. Opacus
runs with its ordinary, insecure noise, since its secure mode no longer installs. With --against, it times
whole commands instead.
"""

import argparse
import contextlib
import copy
import json
import resource
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from studies.commands import PARTS, compare
from torch.utils.flop_counter import FlopCounterMode

from privorl.cli.allocator import keep_freed_memory
from privorl.config import make_config
from privorl.method.budget import divide_budget
from privorl.method.encoding.measure import estimate_encoding
from privorl.method.training import draw_batch, fragments_per_unit, model_objective
from privorl.model.generator import Batch, Featurizer, Generator
from privorl.model.optimiser import Optimiser
from privorl.model.random import Seeded
from privorl.privacy.clipping import add_clipped
from privorl.privacy.curator import Curator
from privorl.privacy.dpsgd import DpSgd
from privorl.privacy.plan import Budget
from privorl.privacy.units import Sample, Units
from privorl.runtime.checkpoints import Checkpoints
from privorl.runtime.cluster import Cluster, choose_device
from privorl.tasks import collect

CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "transition": ("transition", {}),
    "trajectory": ("trajectory", {}),
    "mlp-512": ("transition", {"width": 512}),
    "transformer": ("trajectory", {"preset": "paper"}),
}
# Opacus's hooks keep a gradient for each unit, so they get micro-batches that fit in this.
HOOK_BYTES = 100e6
Step = Callable[[], object]


class Case:
    def __init__(self, name: str, device: torch.device) -> None:
        level, settings = CASES[name]
        data, config = collect("maze-medium"), make_config(level, settings)
        self.units = Units(data, config.level)
        cluster = Cluster(device=device)
        curator = Curator(data, Budget(unit=config.level, epsilon=10, delta=1e-6), Checkpoints(None, cluster))
        curator.select(partial(divide_budget, config=config))
        self.model = Generator(Featurizer(estimate_encoding(curator), config, device))
        for parameter in self.model.parameters():
            # Zeros in the output layers would hide wrong clipping.
            torch.nn.init.normal_(parameter, std=0.05)
        self.twin = copy.deepcopy(self.model)
        mechanism, optimiser = curator.plan.gaussian("model"), Optimiser(self.model, config.learning_rate)
        expected_batch = mechanism.sample_rate * curator.count
        objective = model_objective(self.model, expected_batch)
        self.trainer = DpSgd(self.model, objective, optimiser, mechanism, self.units, curator.count, cluster)
        self.fragments = fragments_per_unit(self.model.featurizer, expected_batch)
        self.random, self.rng = Seeded(0, device=device), np.random.default_rng(0)

    def private(self) -> Step:
        return lambda: self.trainer.step(0)

    def _parts(self, size: int) -> list[np.ndarray]:
        units = self.rng.integers(len(self.units), size=round(self.trainer.expected_batch))
        return np.array_split(units, -(-len(units) // size))

    def batch(self, units: np.ndarray) -> Batch:
        sample = Sample(self.units, units, self.trainer.annotations, self.trainer.stream)
        return draw_batch(self.model.featurizer, sample, self.fragments)

    def _losses(self, model: torch.nn.Module, units: np.ndarray) -> torch.Tensor:
        return model(self.batch(units), self.random)

    def plain(self, size: int) -> Step:
        model = copy.deepcopy(self.twin)
        optimiser = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

        def step() -> None:
            optimiser.zero_grad()
            for units in self._parts(size):
                (self._losses(model, units).sum() / self.trainer.expected_batch).backward()
            optimiser.step()

        return step

    def _opacus(self, ghost: bool) -> tuple[torch.nn.Module, DPOptimizer, Callable[[Callable], None]]:
        model = copy.deepcopy(self.twin)
        wrapped = (
            GradSampleModuleFastGradientClipping(model, max_grad_norm=1.0, loss_reduction="sum")
            if ghost
            else GradSampleModule(model, loss_reduction="sum")
        )
        optimiser = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(
            torch.optim.Adam(model.parameters(), 1e-4, fused=True),
            noise_multiplier=self.trainer.mechanism.noise_multiplier,
            max_grad_norm=1.0,
            expected_batch_size=round(self.trainer.expected_batch),
            loss_reduction="sum",
        )

        def backward(losses: torch.Tensor) -> None:
            if ghost:
                from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

                DPTensorFastGradientClipping(wrapped, optimiser, losses, "sum").backward()
            else:
                losses.sum().backward()

        return wrapped, optimiser, backward  # type: ignore[return-value]

    def opacus(self, ghost: bool, size: int) -> Step:
        model, optimiser, backward = self._opacus(ghost)

        def step() -> None:
            parts = self._parts(size)
            for n, units in enumerate(parts, 1):
                backward(self._losses(model, units))
                optimiser.signal_skip_step(do_skip=n < len(parts))
                optimiser.step()
                optimiser.zero_grad()

        return step

    def clips_correctly(self, ghost: bool) -> bool:
        """Whether Opacus's clipped sum is privorl's, which the tests check against per-sample gradients."""
        batch, device = self.batch(np.arange(8)), self.random.device
        ours = copy.deepcopy(self.twin)
        for parameter in ours.parameters():
            parameter.grad = torch.zeros_like(parameter)
        add_clipped(ours, lambda: ours(batch, Seeded(1, device=device)), 1.0)
        model, optimiser, backward = self._opacus(ghost)
        try:
            backward(model(batch, Seeded(1, device=device)))
            optimiser.signal_skip_step()
            optimiser.step()
        except RuntimeError:
            return False
        pairs = zip(ours.parameters(), model.parameters(), strict=True)
        return all(torch.allclose(a.grad, b.summed_grad, rtol=1e-2, atol=1e-4) for a, b in pairs)


def milliseconds(step: Step) -> float:
    began = time.perf_counter()
    step()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - began)


def product_rate(device: torch.device) -> float:
    """Operations a millisecond in a large float32 matrix product."""
    square = torch.randn(1536, 1536, device=device)
    return 2 * 1536**3 / min(milliseconds(lambda: square @ square) for _ in range(8))


def measure(name: str, device: torch.device, seconds: float) -> dict[str, Any]:
    case = Case(name, device)
    steps = {("private", 0): case.private()}
    # The others get privorl's micro-batches or the whole batch, whichever serves them better.
    whole = round(case.trainer.expected_batch)
    sizes = {min(case.trainer.objective.micro_batch, whole), whole}
    steps |= {("plain", size): case.plain(size) for size in sizes}
    if case.clips_correctly(ghost=True):
        steps |= {("ghost", size): case.opacus(True, size) for size in sizes}
    if case.clips_correctly(ghost=False):
        fitting = max(1, int(HOOK_BYTES / 4 / len(case.trainer.optimiser.weights)))
        steps |= {
            ("hooks", size): case.opacus(False, size) for size in {min(size, fitting) for size in sizes}
        }

    first = {key: milliseconds(step) for key, step in steps.items()}
    # A contender that is ten times slower needs no finer measurement.
    times = {key: [took] if took > 10 * first["private", 0] else [] for key, took in first.items()}
    close = [key for key in steps if not times[key]]
    began = time.perf_counter()
    while len(times["private", 0]) < 5 or time.perf_counter() - began < seconds:
        for key in close:
            times[key].append(milliseconds(steps[key]))

    def best(*modes: str) -> float | None:
        medians = [statistics.median(found) for (mode, _), found in times.items() if mode in modes]
        return round(min(medians), 2) if medians else None

    with FlopCounterMode(display=False) as counter:
        steps["plain", whole]()
    command = [sys.executable, __file__, "--memory", name, "--device", device.type]
    return {
        "name": name,
        "plain_ms": best("plain"),
        "private_ms": (private := best("private")),
        "opacus_ms": best("ghost", "hooks"),
        "opacus_ghost_ms": best("ghost"),
        "opacus_hooks_ms": best("hooks"),
        "parameters": len(case.trainer.optimiser.weights),
        "product_rate_share": round(counter.get_total_flops() / (private or 1) / product_rate(device), 2),
        "peak_mb": int(subprocess.run(command, capture_output=True, check=True).stdout),
    }


def peak_megabytes() -> int:
    # On Linux, getrusage also counts the process that started this one.
    with contextlib.suppress(OSError), open("/proc/self/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) // 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seconds", type=float, default=10, help="spent on timing each case")
    parser.add_argument(
        "--memory", choices=CASES, help="only print the peak MB of a process that trains this case"
    )
    parser.add_argument("--against", metavar="REVISION", help="time whole commands beside this git revision")
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS), help="of those commands")
    options = parser.parse_args()
    if options.against:
        compare(options.against, options.part)
        return
    warnings.simplefilter("ignore")
    # privorl does this for itself, and here it serves every contender.
    keep_freed_memory()
    device = choose_device(options.device)
    if options.memory:
        step = Case(options.memory, device).private()
        for _ in range(3):
            step()
        print(peak_megabytes())
        return

    cases = [measure(name, device, options.seconds) for name in options.case]
    if options.json:
        print(json.dumps({"cases": cases, "threads": torch.get_num_threads(), "device": str(device)}))
        return
    print("| Case | Plain | privorl | Opacus ghost | Opacus hooks | Cost | Speed-up | Product rate | Peak |")
    print("|---" * 9 + "|")
    for c in cases:
        times = [
            f"{c[k]:.0f} ms" if c[k] else "wrong"
            for k in ("plain_ms", "private_ms", "opacus_ghost_ms", "opacus_hooks_ms")
        ]
        faster = f"{c['opacus_ms'] / c['private_ms']:.2f}×" if c["opacus_ms"] else ""
        rest = [
            f"{c['private_ms'] / c['plain_ms']:.2f}×",
            faster,
            f"{c['product_rate_share']:.0%}",
            f"{c['peak_mb']} MB",
        ]
        print("| " + " | ".join([c["name"], *times, *rest]) + " |")


if __name__ == "__main__":
    main()
