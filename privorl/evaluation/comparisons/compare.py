"""Every comparison of two data sets that has an interval."""

from privorl.data.frame import Frame
from privorl.evaluation.comparisons.comparison import Comparison, judged
from privorl.evaluation.comparisons.over_time import compare_over_time
from privorl.evaluation.comparisons.people import compare_people
from privorl.evaluation.comparisons.rows import compare_rows
from privorl.evaluation.comparisons.timelines import Timelines, has_timelines


def compare(real: Frame, synthetic: Frame) -> tuple[Comparison, ...]:
    found = list(compare_rows((real, synthetic)))
    if has_timelines(real):
        pair = Timelines(real), Timelines(synthetic)
        found += [*compare_people(pair), *compare_over_time(pair)]
    return judged(found)
