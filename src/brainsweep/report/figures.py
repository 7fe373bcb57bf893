"""Create figures in the report's style, and save each as SVG, as PDF and in a form that the page can embed."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from brainsweep.utils.files import write_atomically

ACCENT_COLOUR = "#1b6ca8"
NEUTRAL_COLOUR = "#8a94a3"
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5b4b8a", "#7f7f2a")
MARKERS = ("o", "s", "D", "^", "v", "P")
MAX_PANELS_PER_ROW = 3
RC_PARAMETERS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "brainsweep",
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "text.parse_math": False,  # a $ in a user's name is literal
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "axes.prop_cycle": f"cycler(color={COLOURS})",
}
# The formats that are saved, each with the metadata that keeps its bytes the same from run to run.
METADATA_BY_FORMAT = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None, "Creator": None}}


class SavedFigure(NamedTuple):
    """A figure as the page embeds it. The dark theme inverts it, unless it `keeps_colours`."""

    data_uri: str
    width_inches: float
    alt_text: str
    keeps_colours: bool


class FigureWriter:
    """Creates the report's figures, and saves them in one directory.

    Parameters
    ----------
    directory
        Where the files go.
    method_names
        The study's methods. Each gets a colour and a marker that it keeps in every figure.

    Attributes
    ----------
    saved : dict of str to SavedFigure
        The figures so far, by name. The templates' macro `chart` shows one.
    method_styles : dict of str to dict
        Each method's keyword arguments for `Axes.plot`.
    """

    def __init__(self, directory: Path, method_names: Sequence[str]) -> None:
        self.directory = directory
        self.saved: dict[str, SavedFigure] = {}
        self.method_styles: dict[str, dict[str, Any]] = {}
        for index, name in enumerate(method_names):
            cycle_count, colour_index = divmod(index, len(COLOURS))
            self.method_styles[name] = {"color": COLOURS[colour_index], "marker": MARKERS[cycle_count % len(MARKERS)]}

    @contextmanager
    def create_figure(
        self,
        name: str,
        width: float,
        height: float,
        panel_count: int = 1,
        *,
        alt_text: str,
        keeps_colours: bool = False,
    ) -> Iterator[list[Axes]]:
        """Create a figure, and save it when the block ends.

        Parameters
        ----------
        name
            The files' stem, and the key in `saved`.
        width, height
            The size of each panel, in inches.
        panel_count
            Panels wrap into rows of at most `MAX_PANELS_PER_ROW`.
        alt_text
            What the figure shows, for a reader who cannot see it.
        keeps_colours
            Whether the dark theme must show the figure unchanged. That is always so for a figure with a bitmap.

        Yields
        ------
        list of Axes
            The panels, row by row.
        """
        row_count = ceil(panel_count / MAX_PANELS_PER_ROW)
        column_count = ceil(panel_count / row_count)
        with mpl.rc_context(RC_PARAMETERS):
            figure = Figure((width * column_count, height * row_count), layout="constrained")
            yield [figure.add_subplot(row_count, column_count, 1 + index) for index in range(panel_count)]
            has_bitmap = any(axes.images for axes in figure.axes)
            self._save(name, figure, alt_text=alt_text, keeps_colours=keeps_colours or has_bitmap)

    def _save(self, name: str, figure: Figure, *, alt_text: str, keeps_colours: bool) -> None:
        """Write the figure in each format, and record it in `saved`."""
        ConstrainedLayoutEngine().execute(figure)  # once for both files
        figure.set_layout_engine(None)
        bounding_box = figure.get_tightbbox().padded(0.05)
        for file_format, metadata in METADATA_BY_FORMAT.items():
            with write_atomically(self.directory / f"{name}.{file_format}") as temporary_path:
                figure.savefig(temporary_path, format=file_format, bbox_inches=bounding_box, metadata=metadata)
        svg = (self.directory / f"{name}.svg").read_bytes()
        self.saved[name] = SavedFigure(
            encode_data_uri(svg, "image/svg+xml"), bounding_box.width, alt_text, keeps_colours
        )


def encode_data_uri(content: bytes, media_type: str) -> str:
    """Encode a file's `content` for the `src` of an `<img>`, so that the page needs no other file."""
    return f"data:{media_type};base64,{b64encode(content).decode()}"
