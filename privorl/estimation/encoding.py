"""All that the model has to know of the data before it is built."""

from privorl.estimation.budget import has_first_method
from privorl.estimation.laws import find_laws
from privorl.estimation.lengths import estimate_lengths
from privorl.estimation.pool import Pool
from privorl.estimation.scales import estimate_scales
from privorl.models.encoding import Encoding
from privorl.privacy.curator import Curator
from privorl.privacy.plan import Plan
from privorl.runtime.notices import headed
from privorl.runtime.progress import say


def estimate_encoding(curator: Curator) -> Encoding:
    def estimate() -> Encoding:
        layout, scales = estimate_scales(Pool(curator, "ranges"), curator.layout)
        sizes = {}
        if (unit := curator.plan.unit) != "transition":
            sizes = estimate_lengths(Pool(curator, "lengths"), unit == "person", layout.max_steps)
        encoding = Encoding(layout=layout, scales=scales, **sizes)
        laws = find_laws(Pool(curator, "laws"), encoding) if curator.plan.has("laws") else ()
        return encoding.model_copy(update={"laws": laws})

    encoding = curator.checkpoints.record("encoding", Encoding, estimate)
    for warning in range_warnings(encoding, curator.plan):
        say(headed(warning))
    return encoding


def range_warnings(encoding: Encoding, plan: Plan) -> tuple[str, ...]:
    names = [
        f'"{column.name}"'
        for column, scale in zip(encoding.layout.columns, encoding.scales, strict=True)
        if column.kind != "category" and not scale.span and None in (column.low, column.high)
    ]
    if not names or has_first_method(plan):
        return ()
    return (
        f"No range was found for {', '.join(names)} at this budget, so do not rely on the synthetic "
        "values there. Declared bounds, more data or a larger --eps would help.",
    )
