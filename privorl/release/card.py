"""A release's README: the label in plain words, and how to use the data."""

import json

import jinja2

from privorl.data.layout import Column, Layout
from privorl.formats.coding import Coding
from privorl.release import dictionary, earlier, match, spent
from privorl.release.analyses import Answers
from privorl.release.guarantee import round_up
from privorl.release.label import FORMAT, TABLE, Label, flat_settings
from privorl.release.markup import cell, code, plain, quotation
from privorl.release.wording import NOUNS

LONGEST_LIST = 60


def render_card(
    label: Label,
    layout: Layout,
    times: dictionary.Times = dictionary.FIRST_TIMES,
    answers: Answers | None = None,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("privorl.release"),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.tests["on_guarantee"] = earlier.on_guarantee
    environment.filters |= {
        "code": code,
        "cell": cell,
        "plain": plain,
        "quotation": quotation,
        "names": _names,
        "json": lambda value: json.dumps(value, ensure_ascii=False),
        "number": lambda value: f"{value:.6g}",
        "bound": lambda value: f"{round_up(value):g}",
        "count": lambda value: f"{value:,}",
        "percent": lambda rate: f"{round_up(round(100 * rate, 9), 3):g}%",
    }
    template = environment.get_template(
        "card.md.jinja" if label.format == FORMAT else f"earlier/format_{label.format}.md.jinja"
    )
    return template.render(
        label=label,
        layout=layout,
        about={key: text for key, text in label.about if text and text.strip()},
        spent=label.spent,
        spent_notes=spent.notes(label.spent, label.sites) if label.spent else (),
        times=times,
        answers=answers,
        settings=flat_settings(label.settings),
        matches=match.worst_first(label.match),
        close=match.CLOSE,
        fair=match.FAIR,
        nouns=NOUNS,
        noun=NOUNS[label.unit],
        table=TABLE if layout.table is not None else None,
        discrete=len(layout.actions) == 1 and layout.actions[0].kind == "category",
        entries=dictionary.entries(layout, label.level, times),
        voted=dictionary.undeclared(layout) if label.plan.has("categories") else (),
        marks=Coding(layout.actions).missing_marks,
        hidden=tuple(column for column in layout.observations if column.hidden),
        hidden_places=Coding(layout.observations).hidden,
    )


def _names(columns: tuple[Column, ...]) -> str:
    rest = len(columns) - LONGEST_LIST
    shown = ", ".join(code(column.name) for column in columns[:LONGEST_LIST]) or "none"
    return f"{shown} and {rest:,} more" if rest > 0 else shown
