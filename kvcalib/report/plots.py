"""The page's plots, as inline SVG. They hold figures and fixed labels, never a checkpoint's words.

All have one size, that of a phone's screen, so the page can set them side by side or stack them.
"""

import io
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from kvcalib.cache_format import FORMATS, CacheDtype
from kvcalib.prediction import Prediction
from kvcalib.results import LayerQuality, PositionQuality, Quality, TensorQuality
from kvcalib.scales import KINDS, Kind

from .sections import Point

_INK, _GREY, _GRID = "#17212f", "#5d6878", "#e8ebf0"
_BLUE, _PALE, _PALEST = "#2f66c4", "#a9c4ee", "#dde8f9"
_ORANGE, _RED = "#d9820b", "#c62f2f"
_BEHIND_TEXT = {"fc": "white", "lw": 0, "pad": 0.3, "alpha": 0.85}
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 8.5,
    "text.color": _GREY,
    "text.parse_math": False,
    "axes.labelcolor": _GREY,
    "axes.edgecolor": "#c3cad5",
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": _GRID,
    "xtick.color": "#c3cad5",
    "xtick.labelcolor": _GREY,
    "ytick.labelcolor": _GREY,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.handlelength": 1.2,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.1,
    "legend.labelspacing": 0.2,
}


@dataclass(frozen=True)
class Plot:
    title: str
    svg: str


Span = tuple[float, float]


@dataclass(frozen=True)
class Window:
    """The magnitudes that a layer's Q, K or V scale can hold. With one scale, the spans are equal.

    Both are None if a scale is not finite and positive. `every_head` is None as well if the heads'
    windows do not overlap.
    """

    layer: int
    some_head: Span | None
    every_head: Span | None
    seen: TensorQuality | None


def range_plots(prediction: Prediction, quality: Quality | None) -> list[Plot]:
    """One for each of Q, K and V that is held in fp8, on a common axis."""
    by_kind = {kind: windows(prediction, quality, kind) for kind in KINDS}
    dtypes = {kind: dtype for kind in KINDS if (dtype := element_type(prediction, kind))}
    sizes = [FORMATS[dtype].largest for dtype in dtypes.values()]
    for window in (window for found in by_kind.values() for window in found):
        sizes += window.some_head or ()
        sizes += [window.seen.amax] if window.seen and 0 < window.seen.amax < math.inf else []
    return [
        plot(
            f"{kind.upper()} in {dtype.removeprefix('fp8_')}",
            partial(_ranges, by_kind[kind], FORMATS[dtype].largest, (min(sizes), max(sizes))),
        )
        for kind, dtype in dtypes.items()
        if by_kind[kind]
    ]


def error_plots(quality: Quality) -> list[Plot]:
    return [
        plot("Attention error by layer", partial(_attention_errors, quality.layers)),
        plot("Kernel error by layer", partial(_kernel_errors, quality.layers)),
        plot("KL by position", partial(_positions, quality.positions)),
    ]


def capacity_plot(points: Sequence[Point], max_kl: float) -> Plot:
    return plot("Error against capacity", partial(_trade_off, points, max_kl))


def plot(title: str, draw: Callable[[Axes], None]) -> Plot:
    # "default" sets a user's matplotlibrc aside, and the salt makes the SVG's ids repeatable.
    with style.context(["default", _STYLE, {"svg.hashsalt": title}]):
        figure = Figure(figsize=(3.5, 2.45))
        axes = figure.add_axes((0.145, 0.165, 0.84, 0.69))
        draw(axes)
        figure.legend(loc="upper left", ncols=3, borderaxespad=0, borderpad=0.2)
        text = io.StringIO()
        figure.savefig(text, format="svg", transparent=True)
    svg = text.getvalue()
    # Inside HTML, an SVG needs no prologue or namespaces, and its groups' ids would collide.
    svg = re.sub(r"<metadata>.*?</metadata>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    svg = re.sub(r' xmlns(:\w+)?="[^"]*"|(?<=<g) id="[^"]*"', "", svg)
    return Plot(title, re.sub(r"\s+", " ", svg))


def _ranges(found: Sequence[Window], unscaled_top: float, extent: Span, axes: Axes) -> None:
    """The axis is linear in log10, which copes with any scale that a file can hold."""

    def bars(spans: dict[int, Span], colour: str, label: str) -> None:
        _bars(
            axes, {x: (math.log10(a), math.log10(b)) for x, (a, b) in spans.items()}, colour, label
        )

    low, high = map(math.log10, extent)
    margin = 0.05 * (high - low) or 1
    axes.set_ylim(low - margin, high + margin)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda power, _: _power_of_ten(round(power))))
    per_head = any(w.some_head != w.every_head for w in found)
    if per_head:
        bars({w.layer: w.some_head for w in found if w.some_head}, _PALEST, "some heads")
    label = "every head" if per_head else "window"
    bars({w.layer: w.every_head for w in found if w.every_head}, _PALE, label)

    seen = {w.layer: w.seen for w in found if w.seen and 0 < w.seen.amax < math.inf}
    for colour, label, clips in ((_INK, "amax", False), (_RED, "amax, clipped", True)):
        dots = {x: math.log10(t.amax) for x, t in seen.items() if bool(t.clipped) == clips}
        if dots:
            axes.plot(*zip(*dots.items(), strict=True), "o", ms=_dot(found), c=colour, label=label)
    top = f"{unscaled_top:,.0f} (scale 1.0)"
    axes.axhline(math.log10(unscaled_top), color=_GREY, lw=0.8, ls=(0, (3, 2)), label=top)
    broken = [w.layer for w in found if not w.some_head or (w.seen and not w.seen.amax < math.inf)]
    _crosses(axes, broken, "invalid")
    _layer_axis(axes, [w.layer for w in found])


def _trade_off(points: Sequence[Point], max_kl: float, axes: Axes) -> None:
    """The KL's axis is linear in log10. Zero lies on its floor, and what is not finite on top."""
    sizes = [math.log10(kl) for kl in (max_kl, *(p.kl for p in points)) if 0 < kl < math.inf]
    floor, top = math.floor(min(sizes, default=-2) - 0.7), max(sizes, default=-2) + 0.35

    def height(kl: float) -> float:
        return floor if kl <= 0 else min(max(math.log10(kl), floor), top) if kl < math.inf else top

    axes.set_ylim(floor, top)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(
        FuncFormatter(lambda y, _: "0" if y == floor else _power_of_ten(round(y)))
    )
    right = max(3.9, 1.1 * max(point.gain for point in points))
    axes.set_xlim(0.8, right)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}\N{MULTIPLICATION SIGN}"))
    axes.set_xlabel("tokens in the same memory")
    axes.axhline(height(max_kl), color=_GREY, lw=0.8, ls=(0, (3, 2)), label="KL limit")
    for label, colour, passes in (("passes", _BLUE, True), ("fails", _RED, False)):
        if dots := [(p.gain, height(p.kl)) for p in points if p.passes == passes]:
            axes.plot(*zip(*dots, strict=True), "o", ms=4, c=colour, label=label, clip_on=False)
    taken: list[tuple[float, float]] = []
    line = 0.075 * (top - floor)
    for point in sorted(points, key=lambda point: height(point.kl)):
        colour, y = _BLUE if point.passes else _RED, height(point.kl)
        if point.interval:
            ends = list(map(height, point.interval))
            axes.plot([point.gain] * 2, ends, c=colour, lw=1.6, alpha=0.2)
        # A name goes beside its dot, or just above the names that are in its way.
        is_left = point.gain > 0.75 * right
        beside = [other.gain for other in points if 0 <= other.gain - point.gain < 0.05 * right]
        x = point.gain - 0.03 * right if is_left else max(beside) + 0.03 * right
        near = (other + line for at, other in taken if abs(at - point.gain) < 0.3 * right)
        taken.append((point.gain, max([y, floor + line / 2, *near])))
        axes.text(
            x, taken[-1][1], point.name.replace("_per_token_head", " per token"), size=7.5,
            ha="right" if is_left else "left", va="center", bbox=_BEHIND_TEXT,
            c=_INK if point.is_chosen else _GREY, weight="bold" if point.is_chosen else "normal",
        )  # fmt: skip


def _attention_errors(layers: Sequence[LayerQuality], axes: Axes) -> None:
    errors = {layer.layer: 100 * layer.attention_error for layer in layers}
    finite = {x: (0.0, y) for x, y in errors.items() if math.isfinite(y)}
    _bars(axes, finite, _BLUE, "rounded against unquantised inputs")
    _value_axis(axes, [errors], "%")
    _layer_axis(axes, list(errors))


def _kernel_errors(layers: Sequence[LayerQuality], axes: Axes) -> None:
    prefill = {layer.layer: 100 * layer.prefill_error for layer in layers}
    decode = {layer.layer: 100 * layer.decode_error for layer in layers}
    _phases(axes, prefill, decode, _dot(layers), "none")
    _value_axis(axes, [prefill, decode], "%")
    _layer_axis(axes, list(prefill))


def _positions(bands: Sequence[PositionQuality], axes: Axes) -> None:
    """The bands widen as they go, so each takes one step of the axis, between its two edges."""
    prefill = {step: band.kl for step, band in enumerate(bands)}
    decode = {step: band.kl_decode for step, band in enumerate(bands)}
    _phases(axes, prefill, decode, 3.5, "-")
    _value_axis(axes, [prefill, decode], "")
    edges = [*(band.start for band in bands), *(band.end for band in bands[-1:])]
    shown = range(len(edges))[:: -(1 + len(edges) // 8)]
    axes.set_xticks([step - 0.5 for step in shown], [f"{edges[step]:,}" for step in shown])
    axes.set_xlim(-0.5, 1.08 * max(len(bands), 1) - 0.5)
    axes.set_xlabel("position")


def _phases(
    axes: Axes, prefill: dict[int, float], decode: dict[int, float], size: float, line: str
) -> None:
    """Decode is a ring around prefill's dot, since the two often agree."""
    for label, points, colour, fill, width in (
        ("prefill", prefill, _BLUE, _BLUE, size),
        ("decode", decode, _ORANGE, "none", 1.9 * size),
    ):
        axes.plot(
            list(points), list(points.values()), label=label, c=colour, ls=line, lw=0.9,
            marker="o", ms=width, mfc=fill, mew=0.8, clip_on=False,
        )  # fmt: skip


def _bars(axes: Axes, spans: dict[int, Span], colour: str, label: str) -> None:
    corners = [
        [(x - 0.4, low), (x - 0.4, high), (x + 0.4, high), (x + 0.4, low)]
        for x, (low, high) in spans.items()
    ]
    if corners:
        axes.add_collection(PolyCollection(corners, facecolors=colour, lw=0, label=label))


def _crosses(axes: Axes, places: Sequence[int], label: str) -> None:
    """Along the top edge, for figures that have no height: they must not vanish."""
    if places:
        axes.plot(
            places, [1] * len(places), "x", c=_RED, ms=4.5, label=label,
            transform=axes.get_xaxis_transform(), clip_on=False,
        )  # fmt: skip


def _value_axis(axes: Axes, series: Sequence[dict[int, float]], unit: str) -> None:
    points = [point for values in series for point in values.items()]
    finite = [0.0, *(y for _, y in points if math.isfinite(y))]
    axes.set_ylim(min(finite), 1.15 * max(finite) or 1)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: _tick(y) + unit))
    _crosses(axes, sorted({x for x, y in points if not math.isfinite(y)}), "not finite")


def _layer_axis(axes: Axes, layers: Sequence[int]) -> None:
    axes.set_xlim(-0.9, max(layers, default=0) + 0.9)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.set_xlabel("layer")


def _dot(layers: Sequence[object]) -> float:
    return 3.0 if len(layers) <= 40 else 1.6


def _tick(value: float) -> str:
    text = f"{value:.3g}" if value == 0 or abs(value) >= 1e-3 else f"{value:.1e}".replace(".0", "")
    return re.sub(r"e\+?(-?)0?", r"e\1", text)


def _power_of_ten(power: int) -> str:
    return f"{10.0**power:g}" if -3 < power < 4 else f"1e{power}"


def element_type(prediction: Prediction, kind: Kind) -> CacheDtype | None:
    """None if this tensor has no static scale. A quantised Q is e4m3 whatever the cache is."""
    if not prediction.kv_cache_dtype.is_calibrated:
        return None
    if kind != "q":
        return prediction.kv_cache_dtype
    quantised = prediction.fp8_query_in_prefill or prediction.fp8_query_in_decode
    return CacheDtype.FP8_E4M3 if quantised else None


def windows(prediction: Prediction, quality: Quality | None, kind: Kind) -> list[Window]:
    dtype = element_type(prediction, kind)
    if dtype is None:
        return []
    seen = {layer.layer: getattr(layer, kind) for layer in quality.layers} if quality else {}
    found = []
    for layer in prediction.layers:
        held = FORMATS[dtype if kind == "q" else prediction.cache_of(layer.layer)]
        least, most = held.smallest, held.largest
        scales, some, every = layer.of(kind), None, None
        if all(scale * least > 0 and scale * most < math.inf for scale in scales):
            some = (min(scales) * least, max(scales) * most)
            if max(scales) * least < min(scales) * most:
                every = (max(scales) * least, min(scales) * most)
        found.append(Window(layer.layer, some, every, seen.get(layer.layer)))
    return found
