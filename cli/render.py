"""Results for a person at a terminal. Text from checkpoints and servers is never read as markup."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from kvcalib.engines.prediction import Prediction
from kvcalib.report.findings import Finding, spans
from kvcalib.report.results import Plan, Quality, Result, ServerGap

_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "cyan"}
_BASES = {"run": "checked against a run of the engine", "source": "from reading the engine"}


def render(result: Result) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for name, prediction in result.engines.items():
        _engine(console, prediction, result.qualities.get(name))
    if result.plan:
        _plan(console, result.plan)
    if result.server:
        console.print(_server_table(result.server))
    for finding, layers in _fold(result.findings):
        _finding(console, finding, layers)
    scope = "" if result.qualities else " (static check only: nothing was measured)"
    scope = " (dry run: nothing was run or written)" if result.plan else scope
    verdict = ("PASSED", "bold green") if result.ok else ("FAILED", "bold red")
    written = f" Written to {_printable(str(result.output))}." if result.output else ""
    console.print(Text.assemble("\n", verdict, scope, ".", written), soft_wrap=True)
    for prediction in result.engines.values():
        console.print("Serve with:" if result.ok else "The launch that was judged:")
        console.print(f"  {_printable(prediction.serve_command)}", soft_wrap=True, style="bold")


def render_failure(finding: Finding) -> None:
    _finding(Console(stderr=True, markup=False, emoji=False, highlight=False), finding, [])


def _engine(console: Console, prediction: Prediction, quality: Quality | None) -> None:
    outcome = f"{prediction.kv_cache_dtype} cache on {prediction.backend}"
    title = f"{prediction.engine} {prediction.version}"
    outcome = f": {outcome if prediction.loads else 'does not load'} ({_BASES[prediction.basis]})"
    console.print(Text.assemble((_printable(title), "bold"), outcome), soft_wrap=True)
    if prediction.layers:
        console.print(_layer_table(prediction, quality))
    if quality:
        console.print(_position_table(quality))
        interval = quality.kl_interval
        lines = (
            f"{quality.tokens:,} held-out tokens, up to position {quality.longest_position:,}, "
            f"on the {quality.kernel} kernel",
            f"KL {quality.kl:.4f}"
            + (f" (95% interval {interval[0]:.4f} to {interval[1]:.4f})" if interval else "")
            + f"; top-1 agreement {quality.top1_agreement:.1%}",
            f"KL in decode {quality.kl_decode:.4f}; at scale 1.0, {quality.kl_unscaled:.4f}",
        )
        console.print(*lines, "", sep="\n", soft_wrap=True)


def _plan(console: Console, plan: Plan) -> None:
    lines = {
        "Format": plan.format,
        "Names": ", ".join(plan.tensor_names) or "none: the scales go in a side file",
        "Data": plan.data,
        "Compute": f"{plan.dtype} on {plan.device}",
        "Memory": f"{decimal(plan.weight_bytes)} of weights at a time, "
        f"{decimal(plan.hidden_state_bytes)} of hidden states",
        "To write": decimal(plan.bytes_to_write),
    }
    for label, text in lines.items():
        console.print(f"{label + ':':10}{_printable(text)}", soft_wrap=True)


def _layer_table(prediction: Prediction, quality: Quality | None) -> Table:
    headers = ["layer", "q_scale", "k_scale", "v_scale"]
    rows = [
        [str(layer.layer), *map(_scale, (layer.q_scale, layer.k_scale, layer.v_scale))]
        for layer in prediction.layers
    ]
    if quality is None:
        return _table(headers, rows)
    for row, layer in zip(rows, quality.layers, strict=True):
        tensors = [tensor for tensor in (layer.q, layer.k, layer.v) if tensor]
        row += [
            f"{max(tensor.clipped for tensor in tensors):.3%}",
            f"{max(tensor.underflowed for tensor in tensors):.2%}",
            f"{layer.attention_error:.1%}",
            f"{max(layer.prefill_error, layer.decode_error):.1%}",
        ]
    return _table([*headers, "clipped", "under-\nflowed", "attn.\nerror", "kernel\nerror"], rows)


def _position_table(quality: Quality) -> Table:
    rows = [
        [f"{p.start:,}-{p.end - 1:,}", f"{p.tokens:,}", f"{p.kl:.4f}", f"{p.kl_decode:.4f}"]
        for p in quality.positions
    ]
    return _table(["positions", "tokens", "KL prefill", "KL decode"], rows)


def _server_table(gaps: Sequence[ServerGap]) -> Table:
    rows = [
        [g.prompts, f"{g.longest_prompt:,}", f"{g.tokens:,}"]
        + [f"{nats:.3f}" for nats in (g.gap, g.own_gap, g.limit)]
        for g in gaps
    ]
    return _table(["prompts", "longest", "generated", "server's gap", "our gap", "limit"], rows)


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for header in headers:
        table.add_column(header, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _scale(values: Sequence[float]) -> str:
    low, high = min(values), max(values)
    return f"{low:.4g}" if len(values) == 1 or low == high else f"{low:.3g} to {high:.3g}"


def _fold(findings: Iterable[Finding]) -> list[tuple[Finding, list[int]]]:
    """One entry for a fault that repeats over layers. The gravest come last, beside the verdict."""
    layers: dict[Finding, list[int]] = defaultdict(list)
    for finding in findings:
        layers[replace(finding, layer=None)] += [] if finding.layer is None else [finding.layer]
    return sorted(layers.items(), key=lambda entry: -list(_STYLES).index(entry[0].severity))


def _finding(console: Console, finding: Finding, layers: Sequence[int]) -> None:
    noun = "layers" if len(set(layers)) > 1 else "layer"
    places = ", ".join(filter(None, [finding.engine, (layers and f"{noun} {spans(layers)}") or ""]))
    label = (f"{finding.severity} {finding.code}", _STYLES[finding.severity])
    line = Text.assemble(label, f" ({places})" if places else "", ": ", _printable(finding.message))
    console.print(line, soft_wrap=True)
    if finding.fix:
        console.print(f"  {_printable(finding.fix)}", soft_wrap=True, style="dim")


def _printable(text: str) -> str:
    """A name in a checkpoint could hold a terminal's control codes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
