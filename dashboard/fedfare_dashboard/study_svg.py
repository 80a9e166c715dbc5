"""A plot as an SVG file of its own, for documents. It follows the reader's light or dark mode."""

import re
import textwrap

from fedfare_dashboard.charts import cut
from fedfare_dashboard.page import render
from fedfare_dashboard.study_plot import Plot, laid_out

_WIDTH = 560
_HEIGHT = 220  # of the frame; the title, the legend and the caption add to it
_MARGIN = 18
_LETTER = 7  # a generous width in pixels, since the reader's font is not known
_KEY = 40
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def svg(plot: Plot) -> str:
    parts, room = laid_out(plot), _WIDTH - 2 * _MARGIN
    keys, left, row = [], 0, 0
    for entry in parts["legend"]:
        name = cut(entry["name"], (room - _KEY) // _LETTER)
        length = _KEY + _LETTER * len(name)
        if left and left + length > room:
            left, row = 0, row + 1
        keys.append(entry | {"name": name, "left": _MARGIN + left, "row": row})
        left += length
    drawn = render(
        "study_plot.svg",
        plot=plot,
        width=_WIDTH,
        height=_HEIGHT,
        margin=_MARGIN,
        title=textwrap.wrap(plot.title, room // (_LETTER + 1)),
        caption=textwrap.wrap(plot.caption, room // _LETTER),
        keys=keys,
        rows=row + 1 if keys else 0,
        **parts,
    )
    return _NOT_XML.sub(" ", drawn)
