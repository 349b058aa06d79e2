"""A result as one self-contained HTML page: no script, and no request for anything outside it."""

import re
from dataclasses import dataclass
from functools import reduce
from importlib.resources import files

import jinja2
from markupsafe import Markup, escape

from kvcalib.findings import Severity, group_findings, layer_faults, spans
from kvcalib.prediction import Prediction
from kvcalib.results import Quality, Result
from kvcalib.version import __version__

from . import sections, tables, tasks, wording
from .plots import Plot, capacity_plot, error_plots, range_plots


@dataclass(frozen=True)
class _Engine:
    """One engine's part of the page. `faults` gives a layer's gravest finding, by row name."""

    prediction: Prediction
    quality: Quality | None
    ranges: list[Plot]
    errors: list[Plot]
    layers: tables.Table
    faults: dict[str, Severity]


def render_page(result: Result, name: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda file: (files(__package__) / file).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": wording.figure,
        "percent": wording.percent,
        "thousands": "{:,}".format,
        "spans": spans,
        "prose": _prose,
    }
    return environment.get_template("page.html.jinja").render(
        name=name,
        result=result,
        findings=group_findings(result.findings),
        engines=[_engine(result, engine) for engine, p in result.engines.items() if p.layers],
        sections=sections,
        overview=[*_trade_off(result), *tasks.retrieval_plots(result.tasks or ())],
        tasks=tasks,
        tables=tables,
        wording=wording,
        version=__version__,
    )


def _trade_off(result: Result) -> list[Plot]:
    seen, points = result.observation or result.quality, sections.points(result)
    return [capacity_plot(points, seen.max_kl)] if seen and points else []


def _engine(result: Result, engine: str) -> _Engine:
    prediction, quality = result.engines[engine], result.qualities.get(engine)
    parts = [tables.scale_table(prediction)]
    if quality:
        parts = [] if prediction.kv_cache_dtype.scales_itself else parts
        parts += [tables.amax_table(quality), tables.error_table(quality)]
    layers = reduce(tables.Table.beside, parts)
    faults = {str(n): fault for n, fault in layer_faults(result.findings, engine).items()}
    errors = error_plots(quality) if quality else []
    return _Engine(
        prediction, quality, range_plots(prediction.as_e4m3, quality), errors, layers, faults
    )


def _printable(value: object) -> object:
    plain = isinstance(value, str) and not isinstance(value, Markup)
    return wording.printable(str(value)) if plain else value


def _prose(text: str) -> Markup:
    """Escape a finding's text, and set what it quotes in backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(wording.printable(text)))))
