"""The YAML at the top of a repository's README. The Hub refuses a commit whose metadata it does not know."""

import re
from typing import Any

from huggingface_hub import DatasetCardData

from privorl.data.about import About
from privorl.text import printable

# From https://huggingface.co/docs/hub/repositories-licenses, without those of particular models.
_LISTED = """
    afl-3.0 agpl-3.0 apache-2.0 artistic-2.0 bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda
    cc cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0
    cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0
    cc0-1.0 cdla-permissive-1.0 cdla-permissive-2.0 cdla-sharing-1.0 ecl-2.0 epl-1.0 epl-2.0 etalab-2.0
    eupl-1.1 eupl-1.2 gfdl gpl gpl-2.0 gpl-3.0 isc lgpl lgpl-2.1 lgpl-3.0 lgpl-lr lppl-1.3c mit mpl-2.0 ms-pl
    ncsa odbl odc-by ofl-1.1 openrail openrail++ osl-3.0 other pddl postgresql unknown unlicense wtfpl zlib
"""
LICENSES = frozenset(_LISTED.split())


def front_matter(about: About) -> str:
    license = _line(about.license)
    fields: dict[str, Any] = {
        "pretty_name": _line(about.title) or None,
        **(_license(license) if license else {}),
    }
    tags = ["reinforcement-learning", "differential-privacy", "synthetic"]
    return f"---\n{DatasetCardData(tags=tags, viewer=False, **fields).to_yaml()}\n---\n"


def _license(text: str) -> dict[str, str]:
    # Where SPDX adds one of these endings, the Hub's id has none.
    spelled = text.lower().replace(" ", "-")
    for name in spelled, re.sub(r"-(1\.0|only)$", "", spelled):
        if name in LICENSES:
            return {"license": name}
    if re.fullmatch(r"https://[\w.-]+(/[\w./~-]*)?", text, re.ASCII):
        return {"license": "other", "license_name": "custom", "license_link": text}
    name = "-".join(re.findall(r"[a-z0-9.]+", spelled))
    return {"license": "other", "license_name": name if 0 < len(name) <= 60 else "custom"}


def _line(text: str | None) -> str:
    return printable(" ".join((text or "").split()))
