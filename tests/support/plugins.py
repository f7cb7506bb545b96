"""Installs plugins for one server, as another package would: through entry points."""

import os
from pathlib import Path

from tests.support.server import INHERITED

ROOT = Path(__file__).parents[2]


def plugged(folder, entry_points):
    """The environment in which `entry_points`, {group: {name: "module:object"}}, are installed."""
    info = Path(folder, "outside-1.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1\n")
    sections = (
        f"[{group}]\n" + "".join(f"{name} = {value}\n" for name, value in entries.items())
        for group, entries in entry_points.items()
    )
    (info / "entry_points.txt").write_text("\n".join(sections))
    paths = [str(folder), str(ROOT), *filter(None, [INHERITED.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}
