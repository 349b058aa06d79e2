import json
import threading

import httpx
import pytest

import kvcalib
from kvcalib.errors import OptionError, ServerError
from kvcalib.evaluation.live import ask, client
from tests.support.fixtures import FIXTURES
from tests.support.models import save_model
from tests.support.runs import calibrated, codes, rescaled, verified
from tests.support.server import Engine, serve

KEY = "sk-not-a-real-key"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Larger weights than usual, so that it has opinions to lose."""
    folder = tmp_path_factory.mktemp("live")
    source = save_model(folder / "model", initializer_range=0.09)
    return source, calibrated(source, folder / "out")


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    monkeypatch.setattr(ask, "NEW_TOKENS", 16)


def check(model, served=None, checked=None, **fault):
    source, sound = model
    layers = kvcalib.verify(served or sound, static=True).engines["vllm"].layers
    with serve(Engine(source, layers, **fault)) as url:
        return verified(checked or sound, server=url, max_length=300)


def failed_kinds(result):
    return {gap.prompts for gap in result.server if not gap.gap <= gap.limit}


def test_a_sound_server_passes_and_the_pass_says_what_it_shows(model):
    result = check(model)
    assert result.ok and [gap.prompts for gap in result.server] == [
        "short",
        "long",
        "shared prefix",
    ]
    assert all(gap.gap == pytest.approx(gap.own_gap, rel=0.1) for gap in result.server)
    (finding,) = [finding for finding in result.findings if finding.code == "server-sound"]
    assert "not show that its cache is fp8" in finding.message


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
def test_faults_a_and_b_a_server_that_misreads_its_cache_fails(model, misreads, kinds):
    result = check(model, misreads=misreads)
    assert codes(result) == {"server-mismatch"} and failed_kinds(result) == kinds


def test_a_server_on_bad_scales_fails_even_beside_the_bad_checkpoint(model, tmp_path):
    small = rescaled(model[1], tmp_path / "small", 1 / 30)
    assert codes(check(model, served=small)) == {"server-mismatch"}
    assert "server-mismatch" in codes(check(model, served=small, checked=small))


def canned(**choice):
    def answer(method, path, headers, request):
        return 200, {"data": [{"id": "tiny"}]} if method == "GET" else {"choices": [choice]}

    return answer


def test_log_probabilities_of_nan_fail(sound):
    with serve(canned(token_ids=[1] * 16, logprobs={"token_logprobs": [None] * 16})) as url:
        result = verified(sound, server=url)
    assert codes(result) == {"server-mismatch"}
    assert json.dumps(result.to_json(), allow_nan=False)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (canned(token_ids=[1], logprobs={"token_logprobs": [-1.0]}), "decoding cannot be judged"),
        (
            canned(token_ids=[999] * 16, logprobs={"token_logprobs": [-1.0] * 16}),
            "not this model's",
        ),
        (canned(logprobs={"tokens": ["a"], "token_logprobs": [-1.0]}), "no token ids"),
        (canned(text="hello", logprobs=None), "no token ids"),
        (lambda *_: (200, {"data": [{"id": "a"}, {"id": "b"}]}), "exactly one model"),
        (lambda *_: (200, b"<html>"), "JSON"),
        (lambda *_: (401, {}), "refused"),
    ],
)
def test_an_unusable_server_gives_no_verdict(sound, answer, message):
    with serve(answer) as url, pytest.raises(ServerError, match=message) as caught:
        verified(sound, server=url)
    assert caught.value.code == "server-unusable"


def test_real_vllm_replies_are_read():
    for exchange in json.loads((FIXTURES / "vllm/exchange.json").read_text()):
        choice = exchange["response"]["choices"][0]
        ids = choice["token_ids"]
        if exchange["request"].get("return_tokens_as_token_ids"):
            del choice["token_ids"]  # the tokens' spelling must then do
        with serve(canned(**choice)) as url, client.connect(f"{url}/v1/") as server:
            completion = server.complete("probe", [30], 3)
        assert (completion.token_ids, completion.logprobs) == (
            ids,
            choice["logprobs"]["token_logprobs"],
        )


def test_the_key_is_sent_and_never_shown(monkeypatch):
    monkeypatch.setenv("KVCALIB_API_KEY", KEY)
    with (
        serve(lambda method, path, headers, body: (500, {"got": headers["Authorization"]})) as url,
        client.connect(url) as server,
        pytest.raises(ServerError, match=r"Bearer \[key\]") as caught,
    ):
        server.only_model()
    assert KEY not in repr(caught.value.finding) + repr(server)


def test_no_redirect_or_proxy_takes_a_request_elsewhere(monkeypatch):
    strays = []
    with serve(lambda *request: strays.append(request) or (200, {})) as elsewhere:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere)
        monkeypatch.delenv("NO_PROXY", raising=False)
        with (
            serve(lambda *_: (307, {}, {"Location": elsewhere})) as url,
            client.connect(url) as server,
            pytest.raises(ServerError, match="redirects"),
        ):
            server.only_model()
    assert not strays


def test_a_silent_server_times_out(monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", httpx.Timeout(0.05))
    done = threading.Event()
    with serve(lambda *_: done.wait(30) and (200, {})) as url, client.connect(url) as server:
        with pytest.raises(ServerError, match="Timeout"):
            server.only_model()
        done.set()


@pytest.mark.parametrize("url", ["127.0.0.1:8000", f"http://me:{KEY}@127.0.0.1", "ftp://127.0.0.1"])
def test_a_wrong_url_is_refused_and_not_echoed(url):
    with pytest.raises(OptionError) as caught, client.connect(url):
        pass
    assert KEY not in repr(caught.value.finding)
