"""A checkpoint's folder: its manifest, and which files in it are ours. No MPI is needed.

The manifest names the one subfolder of arrays that counts, so replacing it commits a save. Until
then it lies in that subfolder as a draft. The draft is what marks a subfolder as unfinished, and no
subfolder without one is ever cleaned up: it may be a checkpoint that was copied without its manifest.
"""

import errno
import json
import os
import re
import secrets
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpctensor.checkpoint.tree import Place, decode, spell
from hpctensor.io.files import PathLike, as_path

#: A checkpoint has the oldest version that can hold it, so that older readers open all that they can.
#: Version 2 adds sparse matrices. Version 3 adds bfloat16, whose bits are stored as uint16.
FORMAT, VERSION = "hpctensor-checkpoint", 3
MANIFEST, _DRAFT = "manifest.json", "manifest.partial"
_ARRAYS = r"arrays-[0-9a-f]{16}"
_ARRAY = r"[0-9]+\.npy"


class CheckpointError(ValueError):
    """A checkpoint is damaged. The message names the file, and what is wrong with it."""


def _checksum(manifest: dict[str, Any]) -> int:
    body = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def read(folder: Path) -> dict[str, Any]:
    """Return a folder's manifest, checked."""
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(errno.ENOENT, f"No checkpoint, since no {MANIFEST}", str(folder))
    return _parse(path)


def _parse(path: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError(f"it does not have the format {FORMAT!r}")
        newer = manifest["version"] > VERSION
        # Every version keeps this checksum, so that damage is never taken for a newer version.
        if manifest["crc32"] != _checksum(manifest):
            raise ValueError("its checksum is wrong")
        if not newer:
            _validate(manifest)
    except OSError:
        raise
    except Exception as error:
        reason = error if isinstance(error, ValueError) else f"it is malformed ({error!r})"
        raise CheckpointError(f"{path} is damaged, or no checkpoint's: {reason}") from None
    if newer:
        raise ValueError(
            f"{path} has format version {manifest['version']}, and this hpctensor reads up to "
            f"version {VERSION}: upgrade it"
        )
    return manifest


def _validate(manifest: dict[str, Any]) -> None:
    for entry in manifest["arrays"]:
        if not re.fullmatch(f"{_ARRAYS}/{_ARRAY}", entry["file"]):
            raise ValueError(f"it names {entry['file']!r}, which is not among its own arrays")
        counts = [entry["bytes"], entry["crc32"], *entry["shape"]]
        known = entry["kind"] in ("tensor", "scalar", "numpy") and isinstance(entry["dtype"], str)
        if not known or any(type(count) is not int or count < 0 for count in counts):
            raise ValueError(f"its entry for {entry['file']} is malformed")
        if entry["kind"] == "tensor":
            names = [name for name, _ in entry["mesh"]]
            used = [names.index(name) for axes in entry["sharding"] for name in axes]
            if len(entry["sharding"]) != len(entry["shape"]) or len(set(used)) < len(used):
                raise ValueError(f"its sharding for {entry['file']} is impossible")
    decode(manifest["state"], lambda number, place: manifest["arrays"][number])


def describe(folder: PathLike) -> dict[str, Any]:
    """Say what a checkpoint holds, from its manifest alone. It needs no MPI, and reads no array.

    Returns
    -------
    dict
        ``"format"`` and ``"version"``; ``"arrays"``, which maps each array's place, such as
        ``"state['u']"``, to its entry in the manifest (``"shape"``, ``"dtype"``, ``"file"``,
        ``"bytes"``, ...); and ``"state"``, with the place's text in place of each array.
    """
    manifest, arrays = read(as_path(folder)), {}

    def note(number: int, place: Place) -> str:
        entry = manifest["arrays"][number]
        arrays[spell(place)] = {**entry, "shape": tuple(entry["shape"])}
        return spell(place)

    state = decode(manifest["state"], note)
    return {
        "format": "checkpoint",
        "version": manifest["version"],
        "arrays": arrays,
        "state": state,
    }


def begin(folder: Path) -> str:
    """Make an empty subfolder for the arrays of a new save, and return its name."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync(path.parent)
    try:
        sweep(folder)  # What killed saves left may be what fills the disk.
    except CheckpointError:
        if not _subfolders(folder) and FORMAT.encode() not in (folder / MANIFEST).read_bytes():
            reason = "Not a checkpoint's manifest, so it is not replaced"
            raise FileExistsError(errno.EEXIST, reason, str(folder / MANIFEST)) from None
    name = f"arrays-{secrets.token_hex(8)}"
    (folder / name).mkdir()
    (folder / name / _DRAFT).touch()
    return name


def commit(folder: Path, name: str, arrays: list[dict[str, Any]], tree: Any, version: int) -> None:
    """Make a subfolder's arrays, which are on the disk, the checkpoint, by one rename."""
    manifest = {"format": FORMAT, "version": version, "arrays": arrays, "state": tree}
    draft = folder / name / _DRAFT
    draft.write_text(json.dumps({**manifest, "crc32": _checksum(manifest)}, indent=1) + "\n")
    for path in (draft, folder / name, folder):
        sync(path)
    _parse(draft)
    superseded = []
    with suppress(CheckpointError):
        superseded = _live(folder)
    for old in superseded:
        with suppress(OSError):
            (old / _DRAFT).touch()  # If a kill follows the rename, the next save removes these.
    os.replace(draft, folder / MANIFEST)
    sync(folder)
    # Only now may the old arrays go. The save has succeeded even if they stay.
    for old in superseded if arrays else [*superseded, folder / name]:
        _discard(old)


def abandon(folder: Path, name: str) -> None:
    """Remove the arrays of a save that failed, unless it got as far as its rename."""
    with suppress(OSError):
        if (
            not (folder / MANIFEST).is_file()
            or name.encode() not in (folder / MANIFEST).read_bytes()
        ):
            _discard(folder / name)
            with suppress(ValueError):
                for live in _live(folder):
                    (live / _DRAFT).unlink(missing_ok=True)


def sweep(folder: Path) -> None:
    """Remove the arrays of unfinished saves, and of unfinished removals."""
    live = _live(folder)
    if stale := [path for path in _subfolders(folder) if path not in live and _unfinished(path)]:
        sync(folder)  # A save may have been killed between its rename and this call.
        for path in stale:
            _discard(path)


def remove(folder: Path) -> None:
    """Remove a checkpoint. Its manifest first turns into a draft, so a kill leaves no checkpoint."""
    with suppress(OSError):
        for live in _live(folder)[:1]:
            os.replace(folder / MANIFEST, live / _DRAFT)
        (folder / MANIFEST).unlink(missing_ok=True)
        sweep(folder)
        folder.rmdir()


def is_missing(folder: Path) -> bool:
    """Tell whether a folder has no manifest, although it holds more than unfinished saves."""
    if (folder / MANIFEST).is_file():
        return False
    if not folder.is_dir():
        return folder.is_symlink()
    return bool(set(folder.iterdir()) - {path for path in _subfolders(folder) if _unfinished(path)})


def _live(folder: Path) -> list[Path]:
    """Return the subfolders that the manifest, if there is one, names."""
    entries = read(folder)["arrays"] if (folder / MANIFEST).exists() else []
    named = {entry["file"].partition("/")[0] for entry in entries}
    return [path for path in _subfolders(folder) if path.name in named]


def _unfinished(arrays: Path) -> bool:
    return (arrays / _DRAFT).exists() or not any(arrays.iterdir())


def _discard(arrays: Path) -> None:
    """Remove our files from a subfolder, the draft last, and then the subfolder if it is empty."""
    with suppress(OSError):
        for path in list(arrays.iterdir()):
            if re.fullmatch(_ARRAY, path.name):
                path.unlink(missing_ok=True)
        (arrays / _DRAFT).unlink(missing_ok=True)
        arrays.rmdir()


def _subfolders(folder: Path) -> list[Path]:
    named = (path for path in folder.iterdir() if re.fullmatch(_ARRAYS, path.name))
    return [path for path in named if path.is_dir() and not path.is_symlink()]


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some can't do it for a folder.
            raise
    finally:
        os.close(descriptor)
