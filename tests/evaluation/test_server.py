"""The live check's verdicts, on a small real server with faults planted in it."""

import json
import threading
from functools import partial
from random import Random

import numpy as np
import pytest
import torch

import kvcalib
from kvcalib.data.rows import Rows
from kvcalib.errors import ServerError
from kvcalib.evaluation import generations
from kvcalib.evaluation.divergence import least_kl, sampled_kl
from kvcalib.evaluation.server import ask
from kvcalib.evaluation.server.distances import _shared_rows
from kvcalib.evaluation.simulator.cache import QuantisedCache
from testkit.engines.server import Engine, as_sglang, canned, serve
from testkit.models.copying import save_copying_model
from testkit.models.served import save_served
from testkit.models.tiny import save_model
from tests.support.runs import WAIVED, calibrated, codes, finding, rescaled, verified

pytestmark = pytest.mark.slow

KINDS = ["short", "long", "shared prefix"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Larger weights than usual, so that it has opinions to lose."""
    folder = tmp_path_factory.mktemp("live")
    source = save_model(folder / "model", initializer_range=0.09)
    return source, calibrated(source, folder / "out")


@pytest.fixture(autouse=True)
def fewer_tokens(monkeypatch):
    monkeypatch.setattr(ask, "NEW_TOKENS", 16)
    monkeypatch.setattr(ask, "_CUTS_A_BAND", 64)
    monkeypatch.setattr(generations, "NEW_TOKENS", 24)


def check(model, served=None, checked=None, through=Engine.__call__, **more):
    """`through(engine, *request)` stands between the client and the engine."""
    source, sound = model
    layers = kvcalib.verify(served or sound, static=True).engines["vllm"].layers
    fault = {name: more.pop(name) for name in ("misreads", "choose") if name in more}
    with serve(partial(through, Engine(source, layers, **fault))) as url:
        return verified(checked or sound, server=url, **{"max_length": 300} | more)


def failed(result, measure):
    return {g.prompts for g in result.server if g.measure == measure and not g.gap <= g.limit}


def failed_kinds(result):
    return failed(result, "log-probabilities")


def words(result, code):
    return " ".join(finding.message for finding in result.findings if finding.code == code)


def test_a_sound_server_passes_and_the_pass_says_what_it_shows(model):
    result = check(model)
    assert result.ok and [gap.prompts for gap in result.server[:3]] == KINDS
    assert all(gap.gap == pytest.approx(gap.own_gap, rel=0.1) for gap in result.server[:3])
    assert all(gap.gap < 0.7 * gap.limit for gap in result.server)
    assert "a 16-bit cache would pass too" in words(result, "server-sound")


@pytest.mark.parametrize(
    ("misreads", "kinds"),
    [
        (lambda phase, prompt, cached: True, {"short", "long", "shared prefix"}),
        (lambda phase, prompt, cached: phase == "decode", {"short", "long", "shared prefix"}),
        (lambda phase, prompt, cached: len(prompt) > 270, {"long"}),
        (lambda phase, prompt, cached: cached, {"shared prefix"}),
    ],
    ids=["always", "only in decode", "only when long", "only on a cached prefix"],
)
def test_a_server_that_misreads_its_cache_fails(model, misreads, kinds):
    result = check(model, misreads=misreads)
    assert codes(result) == {"server-mismatch"} and failed_kinds(result) == kinds


def test_a_server_on_bad_scales_fails_even_beside_the_bad_checkpoint(model, tmp_path):
    small = rescaled(model[1], tmp_path / "small", 1 / 30)
    assert codes(check(model, served=small)) == {"server-mismatch"}
    assert "server-mismatch" in codes(check(model, served=small, checked=small))


def test_log_probabilities_of_nan_fail(sound):
    def answer(method, path, headers, request):
        count = request["max_tokens"] if request else 0
        nan = canned(token_ids=[1] * count, logprobs={"token_logprobs": [None] * count})
        return nan(method, path, headers, request)

    with serve(answer) as url:
        result = verified(sound, server=url)
    assert codes(result) == {"server-mismatch"}
    assert json.dumps(result.to_json(), allow_nan=False)


@pytest.mark.parametrize(
    "choose",
    [
        lambda logprobs, random=Random(0): random.randrange(len(logprobs)),  # noqa: B008
        lambda logprobs: logprobs.topk(3).indices[-1],
    ],
    ids=["any token", "the third best"],
)
def test_tokens_that_are_not_the_model_s_choice_fail_despite_true_log_probabilities(model, choose):
    result = check(model, choose=choose, max_length=96)
    assert codes(result) == {"server-mismatch"} and not failed_kinds(result)
    assert {"first tokens", "later tokens"} <= failed(result, "choice")
    assert "less likely than the model's best" in words(result, "server-mismatch")


def test_a_wrong_first_token_is_not_hidden_by_the_sound_ones_after_it(model):
    def first_is_another_prompt_s(engine, method, path, headers, request):
        status, reply = engine(method, path, headers, request)
        if request:
            other = request | {"prompt": request["prompt"][:1], "max_tokens": 1}
            (wrong,) = engine(method, path, headers, other)[1]["choices"]
            reply["choices"][0]["logprobs"]["top_logprobs"][0] = wrong["logprobs"]["top_logprobs"][
                0
            ]
        return status, reply

    result = check(model, through=first_is_another_prompt_s, max_length=96)
    assert failed(result, "KL") == {"first tokens"} and not failed_kinds(result)


def test_a_fault_at_a_few_positions_fails_and_they_are_named(model):
    result = check(model, misreads=lambda phase, prompt, cached: 200 <= len(prompt) < 225)
    (stretch,) = failed(result, "typical KL")
    first, last = map(int, stretch.removeprefix("first tokens at ").split("-"))
    assert 160 < first < 225 and 200 < last < 260 and stretch in words(result, "server-mismatch")
    assert "first tokens at 0-127" not in failed(result, "KL")


@pytest.fixture(scope="module")
def copier(tmp_path_factory):
    """A model that copies, and rows whose longest never needs its start: only a passage does."""
    folder = tmp_path_factory.mktemp("copier")
    rows = [np.arange(192) % 4, np.arange(4, 130), np.arange(130, 256)]
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps({"input_ids": row.tolist()}) + "\n" for row in rows))
    source = save_copying_model(folder / "model")
    return (source, calibrated(source, folder / "out")), {"data": data, "max_length": 192}


@pytest.mark.parametrize(
    ("seen", "forgotten"),
    [
        (lambda prompt: prompt, set()),
        (lambda prompt: prompt[-128:], {"far start"}),
        (
            lambda prompt: [0] * len(prompt[:40]) + prompt[40:] if len(prompt) > 128 else prompt,
            {"far start"},
        ),
        (lambda prompt: prompt[:32] + prompt[32:][-64:], {"middle"}),
    ],
    ids=["all", "the last 128 tokens", "an overwritten start", "no middle"],
)
def test_a_server_must_recall_all_of_a_prompt(copier, seen, forgotten):
    def altered(engine, method, path, headers, request):
        return engine(
            method, path, headers, request and request | {"prompt": seen(request["prompt"])}
        )

    result = check(copier[0], through=altered, **copier[1])
    assert failed(result, "recall") == forgotten
    assert ("server-mismatch" in codes(result)) == bool(forgotten)
    assert "untested" not in words(result, "server-sound")


def publishing(version=None, cache=None, length=None):
    """It lists no other tokens."""
    pages = {"/v1/models": {"data": [{"id": "tiny", "max_model_len": length}]}}
    if version:
        metric = f'vllm:cache_config_info{{cache_dtype="{cache}",kv_cache_size_tokens="4096"}} 1.0'
        pages |= {"/version": {"version": version}, "/metrics": metric.encode()}

    def through(engine, method, path, headers, request):
        if path in pages:
            return 200, pages[path]
        if request and length and len(request["prompt"]) + request["max_tokens"] > length:
            return 400, {}
        return engine(method, path, headers, request and request | {"logprobs": 0})

    return through


def test_the_result_holds_what_the_server_publishes_and_the_pass_does_not_overclaim(model):
    through = publishing("0.35.2+cu129", "fp8")
    result = check(model, through=through, max_length=64, engine="vllm==0.35.0")
    info, said = result.server_info, words(result, "server-sound")
    assert (info.version, info.cache_dtype, info.cache_tokens) == ("0.35.2+cu129", "fp8", 4096)
    assert result.verdict == "PASSED" and "recall is untested" in said and "mild fault" in said


@pytest.mark.parametrize("cache", ["bfloat16", "fp8_e5m2"])
def test_a_server_with_another_cache_than_was_judged_fails(model, cache):
    through = publishing("0.35.0", cache)
    result = check(model, through=through, max_length=64, engine="vllm==0.35.0")
    assert codes(result) == {"server-differs"} and cache in words(result, "server-differs")


def test_a_server_on_auto_lacks_a_cache_that_only_a_flag_selects(model):
    flags = {"through": publishing("0.36.0", "auto"), "max_length": 64}
    result = check(model, checked=model[0], kv_cache_dtype="int4_per_token_head", **flags)
    assert codes(result) == {"server-differs"} and "bfloat16" in words(result, "server-differs")


@pytest.mark.parametrize(
    ("through", "engine"),
    [
        (publishing("0.24.0", "auto"), "vllm==0.24.0"),
        (publishing("0.37.0rc1.dev5+g1", "auto"), "vllm==0.37.0rc1.dev5"),
        (as_sglang(512, "0.5.9"), "sglang==0.5.9"),
    ],
    ids=["release", "nightly", "engine"],
)
def test_another_engine_or_release_is_a_doubt_that_its_fix_removes(model, through, engine):
    others = [code for code in WAIVED["allow"] if code != "server-differs"]
    result = check(model, through=through, max_length=64, engine="vllm==0.35.0", allow=others)
    assert result.verdict == "UNCONFIRMED"
    assert f"`--engine {engine}`" in finding(result, "server-differs").fix
    assert not words(check(model, through=through, max_length=64, engine=engine), "server-differs")


def test_a_capped_server_is_tested_to_the_length_that_it_publishes(model):
    result = check(model, through=publishing(length=80), max_length=None)
    assert result.ok and not words(result, "length-untested")
    assert result.subject.served_length == result.quality.longest_position == 80
    assert "--max-model-len 80" in result.engines["vllm"].serve_command


@pytest.mark.parametrize("has_generate", [True, False])
def test_sglang_is_tested_to_its_limit_and_lists_tokens_unless_a_gateway_hides_generate(
    model, has_generate
):
    through = as_sglang(80, has_generate=has_generate)
    result = check(model, through=through, max_length=None, engine="sglang")
    assert result.ok and not words(result, "length-untested")
    assert ("mild fault" in words(result, "server-sound")) != has_generate


def test_an_sglang_that_misreads_its_cache_in_decode_fails(model):
    fault = {"misreads": lambda phase, prompt, cached: phase == "decode"}
    result = check(model, through=as_sglang(80), max_length=None, engine="sglang", **fault)
    assert codes(result) == {"server-mismatch"}


def test_a_server_that_allows_another_length_than_was_given_does_not_pass(model):
    capped = {"through": publishing(length=80), "max_length": None}
    assert words(check(model, context=64, **capped), "length-untested")
    with pytest.raises(ServerError, match="takes 80 tokens, and the launch to judge allows 96"):
        check(model, context=96, **capped)


def test_four_sampled_answers_are_asked_for_at_once_and_none_may_stop_short(model):
    together, sampled = threading.Barrier(4, timeout=60), []

    def capped(engine, method, path, headers, request):
        if request and request["temperature"]:
            sampled.append(request)
            together.wait()
            request = request | {"max_tokens": 20}
        return engine(method, path, headers, request)

    with pytest.raises(ServerError, match="20 tokens where 24"):
        check(model, through=capped, max_length=64)
    assert len({request["seed"] for request in sampled}) == 4
    assert all((r["top_k"], r["top_p"], r["ignore_eos"]) == (-1, 1, True) for r in sampled)


@pytest.mark.parametrize(
    ("length", "most_prefilled", "most_scored"), [(8192, 3e6, 7e4), (131_072, 9e6, 5.8e5)]
)
def test_long_rows_are_affordable_and_every_band_is_asked_about(
    monkeypatch, length, most_prefilled, most_scored
):
    monkeypatch.undo()
    random = np.random.default_rng(0)
    rows = Rows(tuple(random.integers(0, 999, n, np.int32) for n in (length, *[2048] * 8)), "")
    asked = [question for group in ask.make_questions(rows, 32, 0) for question in group]
    answered = [np.append(q.prompt, random.integers(0, 999, q.new_tokens - 1)) for q in asked]
    assert max(len(q.prompt) + q.new_tokens for q in asked) == length
    assert sum(len(question.prompt) for question in asked) < most_prefilled
    assert sum(map(len, _shared_rows(answered)[0])) < most_scored
    for band in ask.bands(length):
        inside = [q for q in asked if q.kind is ask.Kind.BAND and len(q.prompt) - 1 in band]
        assert len(inside) >= ask.FEWEST_CUTS and sum(q.new_tokens - 1 for q in inside) >= 90


def test_the_kl_from_sampled_tokens_alone_is_close_to_the_whole_one():
    random = torch.Generator().manual_seed(0)
    logits, change = torch.randn(2, 4000, 200, generator=random)
    truth, other = (2 * logits).log_softmax(-1), (2 * logits + 0.4 * change).log_softmax(-1)
    error = (other - truth).gather(1, other.exp().multinomial(1, generator=random))
    exact = (other.exp() * (other - truth)).sum(1).mean()
    assert sampled_kl(error).mean() == pytest.approx(float(exact), rel=0.1)


@pytest.mark.parametrize("noise", [0.0, 0.3, 3.0])
def test_the_kl_from_listed_tokens_is_a_close_lower_bound(noise):
    logits, change = torch.randn(2, 200, 500, generator=torch.Generator().manual_seed(0))
    truth, other = (4 * logits).log_softmax(-1), (4 * logits + noise * change).log_softmax(-1)
    kl, top = (truth.exp() * (truth - other)).sum(-1), other.topk(20)
    bound = least_kl(truth, top.indices, top.values)
    assert (bound <= kl + 1e-3).all() and bound.mean() >= 0.7 * kl.mean()


def test_a_server_is_compared_with_the_cache_that_its_engine_keeps(tmp_path, monkeypatch):
    """vLLM caches MiniCPM3's expanded K and V, so rounding its latent would be another baseline."""
    checkpoint = calibrated(save_served(tmp_path, "minicpm3"), tmp_path / "out")
    latents, run = [], QuantisedCache.run

    def spy(cache, attention):
        latents.append(attention.latent)
        return run(cache, attention)

    def answer(method, path, headers, request):
        count = request["max_tokens"] if request else 0
        reply = canned(token_ids=[1] * count, logprobs={"token_logprobs": [-1.0] * count})
        return reply(method, path, headers, request)

    monkeypatch.setattr(QuantisedCache, "run", spy)
    with serve(answer) as url:
        result = verified(checkpoint, server=url, samples=1)
    assert result.engines["vllm"].expands_latent and result.server and latents
    assert not any(latents)
