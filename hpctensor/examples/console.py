"""What the examples share: their command lines, progress bars, plots and final check."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import hpctensor as ht


class Parser(argparse.ArgumentParser):
    """An argument parser that all ranks run, and only the first speaks for."""

    def __init__(
        self, name: str, description: str | None, *, plot: bool = False, output: bool = False
    ) -> None:
        super().__init__(
            f"python -m hpctensor.examples.{name}",
            description=description,
            formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        )
        self.add_argument(
            "--device", choices=("cpu", "cuda"), default="cpu", help="where the blocks live"
        )
        if plot:
            self.add_argument("--plot", type=_picture, metavar="FILE.png", help="save a picture")
        if output:
            self.add_argument(
                "--output",
                type=_series,
                metavar="FILE",
                help="write a time series: .nc, .zarr, .h5, or .vtkhdf for ParaView",
            )

    def print_help(self, file: Any = None) -> None:
        """Print the help once."""
        ht.print0(self.format_help(), end="", file=file)

    def error(self, message: str) -> NoReturn:
        """Report a bad command line once, and end every rank."""
        ht.init_mesh()
        ht.print0(f"{self.format_usage()}{self.prog}: error: {message}", file=sys.stderr)
        sys.exit(2)


def at_least(lowest: int) -> Callable[[str], int]:
    """Return an argument type for integers with a lower bound."""

    def integer(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}, not {text}")
        return int(text)

    return integer


def _picture(path: str) -> str:
    """Refuse now a picture that could not be saved after the run."""
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError('needs matplotlib: pip install ".[plot]"')
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise argparse.ArgumentTypeError(f"the folder {folder!r} does not exist")
    if not path.lower().endswith((".png", ".pdf", ".svg", ".jpg", ".jpeg")):
        raise argparse.ArgumentTypeError(f"{path!r} must end in .png, .pdf, .svg or .jpg")
    return path


def _series(path: str) -> str:
    """Refuse now a path that can't hold a series."""
    try:
        ht.io.Series(path).close()
    except (ValueError, OSError, ImportError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return path


def progress(steps: Iterable[int], mesh: ht.ProcessMesh, label: str) -> Iterable[int]:
    """Show a progress bar on the mesh's first rank."""
    if mesh.rank != 0:
        return steps
    from tqdm import tqdm

    bar: Iterable[int] = tqdm(steps, desc=label, unit="step", ncols=79, mininterval=0.25)
    return bar


def figure(title: str) -> tuple[Any, Any]:
    """Return a figure that needs no display, and its axes."""
    from matplotlib.figure import Figure

    picture = Figure(figsize=(6, 5), dpi=120, layout="constrained")
    return picture, picture.add_subplot(title=title)


def check(name: str, value: float, limit: float) -> None:
    """Print an error measure, and end with a failure on every rank unless it is within its limit."""
    ht.print0(f"{name}: {value:.3e} (limit {limit:.1e})")
    if not value <= limit:
        ht.print0("FAILED: that is above the limit", file=sys.stderr)
        sys.exit(1)
