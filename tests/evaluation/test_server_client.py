"""Talking to a server: its replies, its refusals and its key."""

import json
import signal
import subprocess
import sys
import threading

import httpx
import pytest

from kvcalib.errors import OptionError, ServerError
from kvcalib.evaluation.server import ask, client
from kvcalib.evaluation.server.published import is_sglangs_own, server_info
from testkit.engines.server import canned, serve
from tests.support.fixtures import FIXTURES
from tests.support.runs import verified

KEY = "sk-not-a-real-key"
MODELS = {"data": [{"id": "tiny"}]}
ONE_TOKEN = canned(token_ids=[1], logprobs={"token_logprobs": [-1.0]})


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The client's waits, which take no time. No key of the user's is in reach."""
    monkeypatch.delenv(client.KEY_VARIABLE, raising=False)
    monkeypatch.setattr(ask, "NEW_TOKENS", 16)
    monkeypatch.setattr(client, "sleep", (waits := []).append)
    return waits


def complete(answer):
    with serve(answer) as url, client.connect(url) as server:
        return server.complete("tiny", [1, 2], 1)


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


@pytest.mark.parametrize("status", [429, 502, 503, 504])
def test_a_busy_server_is_asked_again(status, waits):
    refusals = [(status, {}, {"Retry-After": "86400"}), (status, {}, {"Retry-After": "7"})]
    completion = complete(lambda *request: refusals.pop() if refusals else ONE_TOKEN(*request))
    assert completion.token_ids == [1] and waits == [7, client.LONGEST_WAIT]


def test_retries_end_and_do_not_blame_the_url(waits):
    with pytest.raises(ServerError, match="still answered 503") as caught:
        complete(lambda *_: (503, {}, {"Retry-After": "soon"}))
    assert len(waits) == client.RETRIES and "URL" not in caught.value.fix


def test_a_reply_that_breaks_off_is_asked_for_again(waits):
    cut = [(200, b"{", {"Content-Length": 100})]
    assert complete(lambda *request: cut.pop() if cut else ONE_TOKEN(*request)).token_ids == [1]
    assert len(waits) == 1


def test_a_refusal_that_will_not_pass_is_not_retried(waits):
    with pytest.raises(ServerError, match="404"):
        complete(lambda *_: (404, {}))
    assert not waits


@pytest.mark.slow
def test_one_ctrl_c_ends_the_wait_for_a_hung_server(sound):
    asked, done = threading.Event(), threading.Event()

    def hang(method, *_):
        if method == "POST":
            asked.set()
            done.wait()
        return 200, MODELS

    # A test runner in the background passes an ignored SIGINT on to its children.
    program = (
        "import signal, cli.main; signal.signal(2, signal.default_int_handler); cli.main.main()"
    )
    with serve(hang) as url:
        line = [sys.executable, "-c", program, "verify", sound, "--max-length=64", "--server", url]
        with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert asked.wait(200)
                process.send_signal(signal.SIGINT)
                printed = process.communicate(timeout=client.TIMEOUT.read / 5)[1]
            finally:
                process.kill()
                done.set()
    assert process.returncode == 130 and "Traceback" not in printed


@pytest.mark.parametrize(
    "choice",
    [
        *({"token_ids": [token]} for token in (float("inf"), float("nan"), 1.5, "1", True, None)),
        {"token_ids": [1, 2]},
        {
            "token_ids": None,
            "logprobs": {"tokens": ["token_id:" + "9" * 5000], "token_logprobs": [-1]},
        },
        *({"logprobs": {"token_logprobs": [p]}} for p in (float("inf"), 0.5, "-1", [], -(10**400))),
        {"logprobs": {"token_logprobs": [-1.0], "top_logprobs": [7]}},
    ],
)
def test_a_junk_reply_gets_a_message(choice):
    with pytest.raises(ServerError, match="no token ids with log-probabilities"):
        complete(canned(**{"token_ids": [1], "logprobs": {"token_logprobs": [-1.0]}} | choice))


@pytest.mark.parametrize(
    "body", [b"null", b"[]", b'{"choices": []}', b"\xff", b"[" * 100_000], ids=len
)
def test_a_body_that_is_no_completion_gets_a_message(body):
    with pytest.raises(ServerError, match=r"JSON|no token ids"):
        complete(lambda *_: (200, body))


def test_a_huge_reply_is_not_read_to_its_end(monkeypatch):
    monkeypatch.setattr(client, "MOST_BYTES", 10)
    with pytest.raises(ServerError, match="more than"):
        complete(ONE_TOKEN)


@pytest.mark.parametrize("status", [307, 401, 403, 404, 503])
def test_no_refusal_draws_a_key_that_was_set_for_another_tool(monkeypatch, status):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    seen = set()
    with pytest.raises(ServerError):
        complete(lambda _, path, headers, body: seen.add(headers["Authorization"]) or (status, {}))
    assert seen == {None}


def test_a_server_that_refuses_our_fields_is_told_apart_from_a_wrong_url():
    refusal = {"message": "[{'type': 'extra_forbidden', 'loc': ('body', 'return_token_ids')}]"}
    with pytest.raises(ServerError, match="refuses a request with return_token_ids") as caught:
        complete(lambda *_: (400, refusal))
    assert "trtllm-serve" in caught.value.fix and "URL" not in caught.value.fix


def test_a_server_that_lists_few_tokens_is_asked_for_few():
    def answer(method, path, headers, request):
        return (400, {}) if request["logprobs"] > 5 else ONE_TOKEN(method, path, headers, request)

    assert complete(answer).token_ids == [1]


METRIC = b'vllm:cache_config_info{block_size="16",cache_dtype="fp8",%s} 1.0'


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        (
            {"/version": {"version": "0.35.0"}, "/metrics": METRIC % b'kv_cache_size_tokens="900"'},
            ("0.35.0", "fp8", 900),
        ),
        ({"/metrics": METRIC % b'num_gpu_blocks="10"'}, (None, "fp8", 160)),
        (
            {
                "/server_info": {
                    "version": "0.5",
                    "kv_cache_dtype": "auto",
                    "max_total_num_tokens": 7,
                }
            },
            ("0.5", "auto", 7),
        ),
        (
            {"/version": {"version": "\x1b[2J"}, "/metrics": b"\xff", "/server_info": []},
            (None,) * 3,
        ),
        ({}, (None,) * 3),
    ],
    ids=["vllm", "older vllm", "sglang", "junk", "nothing"],
)
def test_what_a_server_publishes_is_read(pages, expected):
    def answer(method, path, headers, body):
        return (200, pages[path]) if path in pages else (404, {})

    with serve(answer) as url, client.connect(url) as server:
        info = server_info(server, "tiny")
    assert (info.version, info.cache_dtype, info.cache_tokens) == expected


BASE = {"id": "tiny", "owned_by": "sglang", "parent": None}


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ([BASE, BASE | {"id": "adapter", "parent": "tiny"}], True),
        ([BASE | {"id": "base"}, BASE | {"parent": "base"}], False),
        ([BASE, BASE | {"id": "other"}], False),
        ([BASE | {"owned_by": "vllm"}], False),
    ],
    ids=["base", "adapter", "one of two", "vllm"],
)
def test_generate_is_used_only_where_it_would_reach_the_named_model(models, expected):
    with serve(lambda *_: (200, {"data": models})) as url, client.connect(url) as server:
        assert is_sglangs_own(server, "tiny") == expected


@pytest.mark.parametrize(
    "tops", [[], [None], [[[-1.0, "a", None]]], [[[2.0, 1, None]]], [[[-1.0, 1]]]], ids=str
)
def test_a_malformed_reply_from_generate_gives_no_verdict(tops):
    info = {"output_token_logprobs": [[-1.0, 1, None]], "output_top_logprobs": tops}
    with (
        serve(lambda *_: (200, {"meta_info": info})) as url,
        client.connect(url) as server,
        pytest.raises(ServerError, match="no token ids"),
    ):
        server.generate([1, 2], 1)


def test_no_connection_is_kept_for_another_thread():
    def answer(method, path, headers, request):
        asked.append(headers["Connection"])
        return ONE_TOKEN(method, path, headers, request)

    asked = []
    assert list(complete(answer).token_ids) == [1] and asked == ["close"]
