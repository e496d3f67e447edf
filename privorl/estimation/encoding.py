"""All that the model has to know of the data before it is built."""

from privorl.estimation.lengths import estimate_lengths
from privorl.estimation.scales import estimate_scales
from privorl.models.encoding import Encoding
from privorl.privacy.curator import Curator


def estimate_encoding(curator: Curator) -> Encoding:
    def estimate() -> Encoding:
        layout, scales = estimate_scales(curator.layout, curator.count, curator.sum)
        unit = curator.plan.unit
        sizes = {} if unit == "transition" else estimate_lengths(unit, layout.max_steps, curator.sum)
        return Encoding(layout=layout, scales=scales, **sizes)

    return curator.checkpoints.record("encoding", Encoding, estimate)
