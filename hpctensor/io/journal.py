"""Moving new arrays into a Zarr store as one transaction. The caller holds the store's lock.

All old arrays leave before the first new one arrives, so no reader ever finds two versions mixed.
Meanwhile a journal in the store says what is moving, so that a killed save can be settled.
"""

import json
import os
import re
import shutil
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpctensor.io.stored import blaming, library, name_parts
from hpctensor.io.versions import ChangedError

JOURNAL = ".unfinished-save"


def commit(store: Path, draft: Path, places: list[str]) -> None:
    """Move folders from a draft to the same places in a store. The place "" is the whole store."""
    groups = {parent for place in places for parent in Path(place).parents}
    consolidated = sorted((str(g) for g in groups if _is_consolidated(store / g)), reverse=True)
    work = draft.with_suffix(".moving")
    entry = {"work": work.name, "places": places, "consolidated": consolidated}
    work.mkdir()
    try:
        os.rename(draft, work / "new")
        if places != [""]:
            (work / JOURNAL).write_text(json.dumps(entry))
            os.rename(work / JOURNAL, store / JOURNAL)
    except BaseException:
        shutil.rmtree(work, ignore_errors=True)
        raise
    try:
        replaced = [(n, place) for n, place in enumerate(places) if (store / place).exists()]
        # By consolidated metadata, an array that has left would read as its fill value.
        for group in consolidated if replaced else ():
            _unconsolidate(store / group, work)
        for number, place in replaced:
            os.rename(store / place, work / f"old{number}")
        for place in places:
            os.rename(work / "new" / place, store / place)
        _consolidate(store, consolidated)
    except BaseException:
        for place in places:
            if not (work / "new" / place).exists():
                os.rename(store / place, work / "new" / place)
        _settle(store, entry)
        raise
    _discard(store, work)


def require_settled(store: Path) -> None:
    """Refuse a store whose arrays are moving."""
    if (store / JOURNAL).exists():
        raise ChangedError(
            f"a save into {store} is under way or was killed: ht.load or ht.save settles it, given "
            "permission to write there"
        )


def recover(store: Path) -> None:
    """Settle the save that a kill interrupted, if there is one."""
    if not (store / JOURNAL).exists():
        return
    with blaming(store / JOURNAL, "the journal of a save"):
        entry = json.loads((store / JOURNAL).read_text())
        for place in {*entry["places"], *entry["consolidated"]} - {"."}:
            name_parts(place)
        ours = re.fullmatch(
            rf"\.{re.escape(store.name[:40])}\.[0-9a-f]{{16}}\.moving", entry["work"]
        )
    if not ours or not (store.parent / entry["work"] / "new").is_dir():
        raise ValueError(
            f"a save of {', '.join(entry['places'])} into {store} was killed, and its folder "
            f"{entry['work']} is not beside the store. To use what is left, delete {store / JOURNAL}"
        )
    _settle(store, entry)


def _settle(store: Path, entry: dict[str, Any]) -> None:
    """Fill the vacant places: with the new arrays if one has arrived, and else with the old."""
    work, places = store.with_name(entry["work"]), entry["places"]
    forward = not all((work / "new" / place).exists() for place in places)
    for number, place in enumerate(places):
        source = work / "new" / place if forward else work / f"old{number}"
        if source.exists() and not (store / place).exists():
            os.rename(source, store / place)
    with suppress(Exception):  # The store is whole without it, and would otherwise stay refused.
        _consolidate(store, entry["consolidated"])
    _discard(store, work)


def _discard(store: Path, work: Path) -> None:
    (store / JOURNAL).unlink(missing_ok=True)
    shutil.rmtree(work, ignore_errors=True)


def _is_consolidated(group: Path) -> bool:
    with suppress(FileNotFoundError):
        return bool(json.loads((group / "zarr.json").read_bytes()).get("consolidated_metadata"))
    return (group / ".zmetadata").exists()


def _unconsolidate(group: Path, work: Path) -> None:
    (group / ".zmetadata").unlink(missing_ok=True)
    if (file := group / "zarr.json").exists():
        metadata = json.loads(file.read_bytes()) | {"consolidated_metadata": None}
        (work / file.name).write_text(json.dumps(metadata))
        os.replace(work / file.name, file)


def _consolidate(store: Path, groups: list[str]) -> None:
    for group in groups:
        with warnings.catch_warnings(action="ignore"):  # That format 3 doesn't specify it yet.
            library("zarr", "zarr").consolidate_metadata(store / group)
