"""Draws warm time against memory held, with a point for each allocator, as an SVG."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from .catalog import C_LIBRARY, EBBPOOL, PEERS, TRACE_SECTIONS
from .figures import clean, most_held_over_live
from .results import Results
from .tables import rows_of

FILE = "time-and-memory.svg"

_WIDTH, _HEIGHT = 720, 420
_FONT = 13
# Wider than a character of the common sans-serif fonts is on average.
_CHARACTER = 0.58 * _FONT
_RADIUS = 5
# The chart has a background of its own, as an image cannot know the colour of its page.
_PAPER, _INK, _FAINT, _RULE = "#ffffff", "#1f2328", "#59636e", "#d8dee4"
_OURS, _THEIRS = "#0969da", "#6e7781"
_NS_TICKS = tuple(digit * 10.0**power for power in range(-1, 10) for digit in (1, 2, 5))
_HELD_TICKS = (0.5, 0.9, 1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 1024)


@dataclass(frozen=True)
class Box:
    """A rectangle, with y downwards."""

    left: float
    top: float
    right: float
    bottom: float

    def overlap(self, other: "Box") -> float:
        """Return the area that the two share."""
        width = min(self.right, other.right) - max(self.left, other.left)
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        return max(width, 0) * max(height, 0)


_PLOT = Box(70, 48, _WIDTH - 24, _HEIGHT - 56)


@dataclass(frozen=True)
class _Point:
    title: str
    ns: float
    held: float


@dataclass(frozen=True)
class _Axis:
    """A logarithmic axis, from its first tick at `start` to its last at `end`."""

    ticks: Sequence[float]
    start: float
    end: float

    def place(self, value: float) -> float:
        share = math.log(value / self.ticks[0]) / math.log(self.ticks[-1] / self.ticks[0])
        return self.start + share * (self.end - self.start)


def link(results: Results) -> str:
    """Return the Markdown that shows the chart, or "" if there is none."""
    if not _points(results)[0]:
        return ""
    return f"![Warm time against memory held, for ebbpool and each peer]({FILE})"


def draw(results: Results) -> str:
    """Return the chart, or "" unless ebbpool and a peer have run the same traces."""
    points, traces = _points(results)
    if not points:
        return ""
    x = _Axis(_ticks(_NS_TICKS, [p.ns for p in points], 1.2), _PLOT.left, _PLOT.right)
    y = _Axis(_ticks(_HELD_TICKS, [p.held for p in points], 1.05), _PLOT.bottom, _PLOT.top)
    title = f"Warm time and memory held: geometric means over {traces} traces"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" '
        f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" font-size="{_FONT}" '
        'font-family="Helvetica, Arial, Liberation Sans, sans-serif">',
        f"<title>{title}</title>",
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" rx="8" fill="{_PAPER}"/>',
        _text(_PLOT.left, 28, f"{title}. Down and left is better.", _INK),
        *_axes(x, y),
        *_marks(points, [(x.place(p.ns), y.place(p.held)) for p in points]),
        "</svg>\n",
    ]
    return "\n".join(parts)


def place_labels(titles: Sequence[str], spots: Sequence[tuple[float, float]]) -> list[Box]:
    """Put each label as near its spot as it can be, in the plot and clear of all else."""
    taken = [Box(x - _RADIUS, y - _RADIUS, x + _RADIUS, y + _RADIUS) for x, y in spots]

    def clash(box: Box) -> int:
        outside = box.overlap(box) - box.overlap(_PLOT)
        return round(outside + sum(box.overlap(other) for other in taken))

    for title, spot in zip(titles, spots, strict=True):
        taken.append(min(_places(spot, len(title) * _CHARACTER), key=clash))
    return taken[len(spots) :]


def _places(spot: tuple[float, float], width: float) -> Iterator[Box]:
    """Yield places for a label, the best first."""
    (x, y), gap, height = spot, _RADIUS + 4, _FONT + 4
    for lines in (0, -1, 1, -2, 2, -3, 3, -4, 4, -5, 5, -6, 6, -7, 7):
        top = y + (lines - 0.5) * height
        centred = [x - width / 2] if abs(lines) == 1 else []
        for left in (*centred, x + gap, x - gap - width):
            yield Box(left, top, left + width, top + height)


def _points(results: Results) -> tuple[list[_Point], int]:
    """Return the points, and the number of traces: those that all of the allocators completed."""
    rows = rows_of(results, *TRACE_SECTIONS)
    titles = {EBBPOOL: EBBPOOL} | {peer.name: peer.title for peer in (C_LIBRARY, *PEERS)}
    pairs: dict[str, dict[str, tuple[float, float]]] = {}
    for who in titles:
        for name, row in rows.items():
            outcome = row.get(who, {})
            ns, held = clean(outcome, "warm_ns_per_op"), most_held_over_live(outcome)
            if ns and held and held > 0:
                pairs.setdefault(who, {})[name] = (ns, held)
    common = [name for name in rows if all(name in each for each in pairs.values())]
    if not (common and EBBPOOL in pairs and any(peer.name in pairs for peer in PEERS)):
        return [], 0
    points = [
        _Point(
            titles[who], *(statistics.geometric_mean(each[n][i] for n in common) for i in (0, 1))
        )
        for who, each in pairs.items()
    ]
    return points, len(common)


def _ticks(ticks: Sequence[float], values: Sequence[float], margin: float) -> list[float]:
    """Return the fewest of `ticks` that span the values, with a margin on each side."""
    low, high = min(values) / margin, max(values) * margin
    first = max((tick for tick in ticks if tick <= low), default=low)
    last = min((tick for tick in ticks if tick >= high), default=high)
    return [first, *(tick for tick in ticks if first < tick < last), last]


def _axes(x: _Axis, y: _Axis) -> Iterator[str]:
    for tick in x.ticks:
        at = x.place(tick)
        yield _line(at, _PLOT.top, at, _PLOT.bottom, _RULE)
        yield _text(at, _PLOT.bottom + 18, f"{tick:,.10g}", _FAINT, ' text-anchor="middle"')
    # Nothing can hold less than is live, so a tick below 1 only makes room.
    for tick in (tick for tick in y.ticks if tick >= 1):
        at = y.place(tick)
        yield _line(_PLOT.left, at, _PLOT.right, at, _RULE)
        yield _text(_PLOT.left - 8, at + 4, f"{tick:.4g}x", _FAINT, ' text-anchor="end"')
    across, up = (x.start + x.end) / 2, (y.start + y.end) / 2
    middle = ' text-anchor="middle"'
    yield _text(across, _HEIGHT - 14, "warm ns per operation (log scale)", _INK, middle)
    yield _text(-up, 20, "held / peak live (log scale)", _INK, f'{middle} transform="rotate(-90)"')


def _marks(points: Sequence[_Point], spots: Sequence[tuple[float, float]]) -> Iterator[str]:
    boxes = place_labels([point.title for point in points], spots)
    for point, (x, y), box in zip(points, spots, boxes, strict=True):
        ours = point.title.startswith(EBBPOOL)
        colour, middle = _OURS if ours else _THEIRS, (box.top + box.bottom) / 2
        # The box is wider than the text, so the text keeps to the side that is nearest its point.
        at = min(max(x, box.left), box.right)
        anchor = "start" if x < box.left else "end" if x > box.right else "middle"
        if anchor != "middle" and abs(middle - y) > 1:
            yield _line(x, y, at, middle, colour)
        yield (
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{_RADIUS}" fill="{colour}" stroke="{_PAPER}">'
            f"<title>{escape(point.title)}: {point.ns:,.0f} ns, {point.held:.3f}x</title></circle>"
        )
        yield _text(
            at, middle + 4, point.title, _OURS if ours else _INK, f' text-anchor="{anchor}"'
        )


def _line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" stroke="{colour}"/>'


def _text(x: float, y: float, words: str, colour: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" fill="{colour}"{attributes}>{escape(words)}</text>'
