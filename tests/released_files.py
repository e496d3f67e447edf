"""The files that released versions stored. Nothing in tests/released is ever made again."""

import json
import tarfile
from pathlib import Path

RELEASED = Path(__file__).parent / "released"


def unpack(format, folder):
    """Gives the options of each kind of run, with paths that are relative to `folder`.

    finished/KIND is a finished run. stopped/KIND-STAGE is a stopped one, and is also the PRIVORL_HOME that
    holds its ledger, unless its options name another. The makers in tests/released list the rest.
    """
    with tarfile.open(RELEASED / f"format-{format}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for record in folder.glob("*/*/owner/*.json"):
        record.write_text(record.read_text().replace("<root>", folder.resolve().as_posix()))
    return json.loads((folder / "runs.json").read_text())
