"""The table of ablations: each stage of the method, beside the same revision without it."""

from dataclasses import dataclass

from scoring.comparison import MEASURE_RESOLUTION, SHARE_RESOLUTION
from scoring.inference import Difference, difference
from scoring.printing import figure, table
from scoring.sides import DEFAULT

from reporting.published import Published
from reporting.utility import MEASURES


@dataclass(frozen=True)
class Ablation:
    cell: str
    without: str
    # The measure that the stage is there to improve.
    measure: str
    revision: str
    base: str = DEFAULT


ABLATIONS = {
    "World model": [Ablation("pendulum_trajectory_10", "warm_start=0", "step_error", "d348829")],
    "Laws": [Ablation("pendulum_trajectory_10", "tuning.laws.share=0", "step_error", "d348829")],
    "Exits": [Ablation("cartpole_trajectory_10", "tuning.world-model.exits=0", "missed_endings", "1f07afe")],
    "Noisy tables": [Ablation("maze-medium_trajectory_1_no-public", "critic=0", "in_wall", "d348829")],
    "Shrinkage": [Ablation("hopper_trajectory_10", "tuning.world-model.shrinkage=0", "coverage", "f1066a7")],
    "Imitation": [
        Ablation(cell, "tuning.world-model.imitation=0", "coverage", "d348829")
        for cell in ("cartpole_trajectory_3", "pendulum_trajectory_10")
    ],
    "Curiosity": [
        Ablation("pendulum_transition_10", "curiosity=0", "coverage", "a2404a5"),
        Ablation("pendulum_transition_10", "curiosity=0", "coverage", "1f07afe"),
        Ablation("pendulum_transition_10", "finetuning_curiosity=0", "coverage", "1f07afe"),
        *(
            Ablation(cell, "curiosity=0", "coverage", "d348829")
            for cell in ("maze-medium_transition_10", "maze-medium_trajectory_10", "pendulum_trajectory_10")
        ),
    ],
    "Public data": [
        Ablation(
            "maze-medium_trajectory_1", "pretraining=0,warm_start=0", "in_wall", "84f84f6", "warm_start=0"
        ),
        Ablation("maze-medium_transition_10", "pretraining=0", "step_error", "d348829"),
        Ablation("halfcheetah_transition_1_public", "pretraining=0", "coverage", "9593dac"),
    ],
    "Hazards": [
        Ablation("hopper_trajectory_10", "without=hazards", "length_distribution", "a21403e"),
        Ablation("cartpole_trajectory_3", "without=hazards", "length_distribution", "abed4f4"),
    ],
    "Shares": [
        Ablation("taxi_trajectory_10", "tuning.shares.share=0", "marginal", "3149395"),
        Ablation("cartpole_transition_10", "without=shares", "marginal", "983f34b"),
    ],
    "Returns": [
        Ablation(cell, "without=returns", "return_distribution", "abed4f4")
        for cell in ("cartpole_trajectory_3", "pendulum_trajectory_3")
    ],
}
HEADER = [
    *("Stage", "Cell", "Side without it", "Releases", "Measure", "With, without", "Difference"),
    *("Of real (worst): with, without", "Difference", "Revision"),
]


def _interval(found: Difference) -> str:
    text = f"{figure(found.estimate)} ± {figure(found.margin)}"
    return f"**{text}**" if abs(found.estimate) > found.margin else text


def _row(results: Published, ablation: Ablation) -> list[str]:
    own, sides = results.at(ablation.revision), (ablation.base, ablation.without)
    values = [own.measures(ablation.cell, side)[ablation.measure][:, None] for side in sides]
    shares = [own.shares(ablation.cell, side) for side in sides]
    scores = ["", ""]
    if all(map(len, shares)):
        scores = [
            ", ".join(f"{side.mean():.0f}% ({side.mean(1).min():.0f}%)" for side in shares),
            _interval(difference(shares[1], shares[0], SHARE_RESOLUTION)),
        ]
    return [
        f"`{ablation.cell}`",
        f"`{ablation.without}`",
        ", ".join(str(len(side)) for side in values),
        MEASURES[ablation.measure][0],
        ", ".join(figure(side.mean()) for side in values),
        _interval(difference(values[1], values[0], MEASURE_RESOLUTION)),
        *scores,
        f"`{ablation.revision}`",
    ]


def ablation_table(results: Published) -> str:
    rows = [[stage, *_row(results, one)] for stage, ablations in ABLATIONS.items() for one in ablations]
    return table(HEADER, rows)
