"""What the page says, read back through an HTML parser."""

import math
import re
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib
import pytest
import torch

from kvcalib.cache_format import CacheDtype
from kvcalib.findings import Finding
from kvcalib.report import wording
from kvcalib.report.document import render_page
from kvcalib.report.plots import range_plots, windows
from kvcalib.results import Result
from kvcalib.scales import LayerScales
from tests.report import results


class Page(HTMLParser):
    """`text` is what a reader sees, plots included."""

    def __init__(self, result, name="org/model"):
        super().__init__()
        self.tags, self.attributes, self.pieces = [], [], []
        self.source = render_page(result, name)
        self.feed(self.source)
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        if self.cdata_elem != "style":
            self.pieces.append(data)

    def values(self, *names):
        return [value for name, value in self.attributes if name in names]


@pytest.fixture(scope="module")
def large():
    result = results.measured(range(80), results.in_layers(range(1, 80)), heads=4)
    return Page(replace(result, advice=results.ADVICE, server=results.GAPS))


def test_a_measured_page_has_every_part(large):
    for expected in (
        "FAILED",
        "vllm serve m --kv-cache-dtype fp8",
        "0.0120 nats a token (95% interval 0.0110 to 0.0130)",
        "cut the KL by 25.0%",
        "vllm serve m --skip 0",
        "long 900 64 7.25 0.0300 0.140",
        "79 0.737 to 1.47 0.614 to 1.23",
        "some heads",
    ):
        assert expected in large.text
    assert large.tags.count("svg") == 6


def test_a_fault_in_many_layers_is_one_entry_and_marks_their_rows(large):
    assert large.text.count("K is clipped.") == 1
    assert "clipping vllm, layers 1-79 K is clipped. Run calibrate" in large.text
    assert large.source.count('<tr class="error">') == 79 + 1  # and the server's long prompts


def test_the_page_needs_nothing_outside_itself(large):
    assert not {"script", "link", "img", "image", "iframe"} & set(large.tags)
    assert "://" not in large.source
    ids = large.values("id")
    targets = large.values("href", "xlink:href", "src") + re.findall(r"url\((.*?)\)", large.source)
    assert len(ids) == len(set(ids))
    assert targets and set(targets) <= {f"#{name}" for name in ids}


def test_a_static_pass_does_not_look_measured():
    page = Page(results.static(fp8_query_in_prefill=False, fp8_query_in_decode=False))
    assert "NOT MEASURED Static check only." in page.text
    assert "verdict unmeasured" in page.values("class")
    assert "amax" not in page.text and "Top-1" not in page.text
    assert page.values("aria-label") == ["K in e4m3", "V in e4m3"]


def test_a_dry_run_shows_its_plan_and_no_scales():
    page = Page(results.dry_run())
    assert "NOT MEASURED Dry run" in page.text and "1.0 MB of weights" in page.text
    assert "svg" not in page.tags


def test_each_engine_is_shown_as_what_it_is():
    engines = {
        "vllm": results.prediction(layers=[0, 3]),
        "sglang": results.prediction(engine="sglang", kv_cache_dtype=CacheDtype.BFLOAT16),
        "trtllm": results.prediction(layers=(), engine="trtllm", loads=False),
    }
    page = Page(Result((), engines, {"vllm": results.quality([0, 3])}))
    assert "Static check only for sglang, trtllm." in page.text
    assert "trtllm 0.35.0 no - - not measured" in page.text
    assert "keeps its cache in bfloat16" in page.text
    assert re.findall(r'<th scope="row">(\d+)</th>', page.source) == ["0", "3", "0", "1"]


def test_figures_that_are_not_finite_stay_visible():
    page = Page(results.not_finite())
    assert "1 0.06857 0.05714 0.001257 14.9 12.6 inf nan nan inf nan" in page.text
    assert page.text.count("not finite") == 1 + 3  # the gain, and each plot of errors
    assert page.text.count("invalid") == 1
    assert not [v for v in page.values("d", "x", "y") if re.search("nan|inf", v)]


def test_names_stay_text():
    name = '</title><script a="1">$\\frac{$ {{ 7*7 }} `<b>`\x1b\udcff'
    engine = results.prediction(layers=(), serve_command=name, backend=name, version=name)
    finding = Finding("code", "error", name, name, name)
    plan = replace(results.PLAN, tensor_names=(name,), data=name)
    page = Page(Result((finding,), {"vllm": engine}, plan=plan, output=name), name)
    assert "script" not in page.tags and page.tags.count("b") == 1  # the brand's
    assert page.text.count('</title><script a="1">$\\frac{$ {{ 7*7 }}') == 12
    assert b"\x1b" not in page.source.encode()


@pytest.mark.parametrize(
    ("cache", "kind", "dtype"),
    [
        (CacheDtype.FP8_E4M3, "k", torch.float8_e4m3fn),
        (CacheDtype.FP8_E5M2, "v", torch.float8_e5m2),
        (CacheDtype.FP8_E5M2, "q", torch.float8_e4m3fn),
    ],
)
def test_a_window_is_what_the_element_type_holds(cache, kind, dtype):
    values = torch.arange(1, 128, dtype=torch.uint8).view(dtype).float()
    least, most = values[0].item(), values[values.isfinite()].max().item()
    layer = LayerScales(0, **{f"{kind}_scale": (0.5, 4.0)})
    engine = replace(results.prediction(kv_cache_dtype=cache), layers=(layer,))
    [window] = windows(engine, None, kind)
    assert window.some_head == (0.5 * least, 4 * most)
    assert window.every_head == (4 * least, 0.5 * most)


def test_scales_that_hold_nothing_are_marked_and_extreme_ones_are_drawn():
    scales = [(0.0,), (-1.0,), (1.0, math.nan), (math.inf,), (1e-45,), (3e38,)]
    layers = tuple(LayerScales(n, k_scale=scale) for n, scale in enumerate(scales))
    engine = replace(results.prediction(), layers=layers)
    assert [w.layer for w in windows(engine, None, "k") if w.some_head] == [4, 5]
    assert ["invalid" in plot.svg for plot in range_plots(engine, None)] == [False, True, False]


def test_plots_neither_follow_nor_change_the_settings_of_matplotlib():
    engine = results.prediction(fp8_query_in_prefill=False, fp8_query_in_decode=False)
    plain = range_plots(engine, None)
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        before = matplotlib.rcParams.copy()
        assert range_plots(engine, None) == plain
        assert dict.items(matplotlib.rcParams) == dict.items(before)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"gain_interval": (-0.001, 0.009)}, "nothing beyond the noise"),
        ({"kl_unscaled": 0.008, "gain_interval": (-0.005, -0.003)}, "worse than scale 1.0"),
        ({"gain_interval": None}, "too few rows"),
        ({"kl_unscaled": math.nan}, "needs its scales"),
    ],
)
def test_a_gain_is_claimed_only_beyond_the_noise(changes, expected):
    assert expected in wording.gain(results.quality(**changes), results.prediction())
