"""What a result looks like at an 80-column terminal, and in a pipe."""

import re
import sys
from dataclasses import replace

import pytest

from kvcalib.cli.render import render
from kvcalib.findings import Finding
from kvcalib.results import Result
from kvcalib.scales import LayerScales
from tests.report import results


@pytest.fixture
def shown(capsys, monkeypatch):
    def show(result, terminal=False):
        monkeypatch.setenv("COLUMNS", "80")
        monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
        render(result, verbose=True)
        return re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)

    return show


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_a_fault_in_80_layers_is_one_line(shown):
    lines = shown(results.static(range(80), results.in_layers(range(80)))).splitlines()
    assert [line for line in lines if "clipped" in line] == [
        "error clipping (vllm, layers 0-79): K is clipped."
    ]


@pytest.mark.parametrize("terminal", [False, True])
def test_markup_and_control_codes_stay_text(shown, terminal):
    name = "[/b][red]:x:\x1b[2J\r\n\u202e"
    engine = results.prediction(serve_command=name, backend=name, version=name)
    result = Result(
        (Finding("code", "error", name, name, name),),
        {"vllm": engine},
        server=(replace(results.GAPS[0], prompts=name),),
        plan=replace(results.PLAN, tensor_names=(name,)),
        output=name,
    )
    text = shown(result, terminal)
    assert all(char.isprintable() for char in text.replace("\n", ""))
    assert text.count(r"[/b][red]:x:\x1b[2J") == 10


@pytest.mark.parametrize("heads", [1, 8])
def test_80_layers_fit_80_columns_with_the_worst_in_view(shown, heads):
    wordy = Finding("wordy", "info", "word " * 40, "fix " * 40)
    result = results.measured(range(80), [wordy, *results.in_layers([5])], heads)
    text = shown(result, terminal=True)
    assert max(map(len, text.splitlines())) <= 80
    assert "\n\n\n" not in text
    named = {row.split()[0] for row in rows(text) if row}
    assert {"5", "79"} <= named and "6" not in named
    assert "6 of 80 layers" in text
    assert ("79 0.737 to 2.46 0.614 to 2.05 0.0135 to 0.045" in rows(text)) == (heads == 8)


def test_equal_layers_share_a_row_but_not_across_a_skipped_one(shown):
    engine = replace(
        results.prediction(), layers=tuple(LayerScales(n) for n in range(80) if n != 7)
    )
    assert {"0-6 1 1 1", "8-79 1 1 1"} <= set(rows(shown(Result((), {"vllm": engine}))))


def test_a_command_is_never_wrapped(shown):
    command = "vllm serve m --kv-cache-dtype-skip-layers " + " ".join(map(str, range(40)))
    result = replace(results.static(), advice=replace(results.ADVICE, serve_command=command))
    assert f"  {command}\n" in shown(result, terminal=True)


def test_a_tiny_kl_keeps_its_digits(shown):
    text = shown(results.measured(kl=3.21e-6, kl_interval=(2e-6, 4e-6)))
    assert "KL 3.21e-06 nats a token (95% interval 2.00e-06 to 4.00e-06); limit 0.05" in rows(text)


def test_a_nan_is_not_hidden_by_its_neighbours(shown):
    assert "1 nan nan inf nan" in rows(shown(results.not_finite()))


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (results.measured(), "PASSED.\n"),
        (results.static(), "NOT MEASURED (static check only)."),
        (replace(results.static(), server=results.GAPS), "PASSED (static and server checks only"),
        (results.dry_run(), "NOT MEASURED (dry run"),
        (results.measured(findings=results.in_layers([0])), "FAILED.\n"),
    ],
)
def test_the_verdict_says_what_it_rests_on(shown, result, verdict):
    assert verdict in shown(result)


def test_the_last_lines_say_what_the_verdict_covers(shown):
    assert rows(shown(results.detailed()))[-7:] == [
        "PASSED.",
        "KL 0.0120; floor 0.00200, limit 0.07",
        "Worst text code, at 0.0150",
        "Engine vllm 0.35.0 (assumed) on H100 (assumed): predicted by tested rules, not observed",
        "Tested to 200 of the 8,192 tokens served",
        "Serve with:",
        "vllm serve m --kv-cache-dtype fp8",
    ]


def test_a_finding_for_each_head_does_not_flood_the_screen(shown):
    findings = [Finding("underflow", "error", f"Head {n}.", "Fix.", "vllm", n) for n in range(50)]
    lines = [row for row in rows(shown(results.static(findings=findings))) if "underflow" in row]
    assert len(lines) == 4 and "(vllm, layers 3-49): 47 more" in lines[-1]


def test_of_many_gaps_none_that_fails_is_left_out(shown):
    sound, failed = results.GAPS
    gaps = [replace(sound, prompts=f"band{n}", gap=n / 1000) for n in range(20)]
    gaps += [replace(failed, prompts=f"bad{n}", measure="choice") for n in range(7)]
    gaps += [replace(failed, prompts="lost", gap=float("nan"), measure="choice")]
    lines = rows(shown(replace(results.static(), server=tuple(gaps))))
    assert sum(line.endswith(" over") for line in lines) == 8
    assert [line.split()[0] for line in lines if line.startswith("band")] == ["band19"]


@pytest.mark.parametrize(
    ("terminal", "no_color", "coloured"), [(True, "", True), (True, "1", False), (False, "", False)]
)
def test_colour_is_only_for_a_terminal_that_wants_it(
    capsys, monkeypatch, terminal, no_color, coloured
):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    render(results.measured())
    assert bool(re.search(r"\x1b\[(1;)?3\dm", capsys.readouterr().out)) == coloured
