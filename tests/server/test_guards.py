"""Who may ask, how much, and what happens when a client or a request fails."""

import http.client
import json
import re
import signal
import socket
import subprocess
from contextlib import closing

import numpy as np
import openai
import pytest
from click.testing import CliRunner

from tests.server.servers import chat_model, serving, wait_until
from tests.tiny import command_line, tiny_model
from zeropoint import ZeroPoint
from zeropoint.cli.commands import zeropoint
from zeropoint.inference.constraints import Constraint
from zeropoint.inference.engine import Engine
from zeropoint.server import app, guards

SHORT = {"model": "me/chat", "prompt": "The", "max_tokens": 4}
ENDLESS = SHORT | {"max_tokens": 90_000, "min_new_tokens": 90_000}


def connect(client):
    return closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port))


def ask(client, path, body=None, method=None, **headers):
    """The response to one request, with its JSON as `value`."""
    with connect(client) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        response = connection.getresponse()
        response.value = response.read()
    if "json" in response.getheader("content-type"):
        response.value = json.loads(response.value)
    if response.status >= 400:
        assert set(response.value["error"]) == {"message", "type", "param", "code"}
    return response


def queue_length(client):
    return ask(client, "/health").value["queue"]


def test_foreign_hosts_and_origins_are_refused(client):
    for host in "localhost:1", "127.0.0.1", "[::1]:8000", "LOCALHOST":
        assert ask(client, "/v1/models", Host=host).status == 200
    for host in "other.example", "localhost.example", "other.example@localhost", "[", "":
        assert ask(client, "/v1/models", Host=host).status == 403
    for origin in "https://other.example", "null", "http://localhost:3000":
        response = ask(client, "/v1/completions", SHORT, Origin=origin)
        assert response.status == 403 and not response.getheader("access-control-allow-origin")


def test_a_key_and_allowed_sites(models):
    site = "https://app.example"
    with serving(models, api_key="secret", hosts=["Box.example"], origins=[site]) as client:
        assert client.completions.create(**SHORT).usage.completion_tokens == 4
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="secre").models.list()
        assert ask(client, "/v1/models").status == ask(client, "/other").status == 401
        assert ask(client, "/v1/models", Authorization="Bearer é").status == 401
        response = ask(client, "/health", Host="box.example:80", Origin=site)
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, site)
        preflight = {"Origin": site, "Access_Control_Request_Method": "POST"}
        assert ask(client, "/v1/completions", method="OPTIONS", **preflight).status == 200
        assert ask(client, "/health", Origin=f"{site}.other").status == 403


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"top_p": NaN}', b'{"model": "\\ud800"}', b"[" * 100_000],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_no_json_object_is_a_400(client, body):
    assert ask(client, "/v1/chat/completions", body).status == 400


def test_unknown_routes_and_methods(client):
    assert ask(client, "/v1/images", SHORT).status == 404
    with pytest.raises(openai.NotFoundError, match=r"This server has .*POST /v1/chat/completions"):
        client.responses.create(model="any", input="Hi")
    assert ask(client, "/v1/completions").status == 405


def test_a_large_or_slow_body_is_refused(client, monkeypatch):
    size = guards.MAX_BODY_BYTES + 1
    assert ask(client, "/v1/completions", b"", Content_Length=str(size)).status == 413
    assert ask(client, "/v1/completions", iter([b" " * size])).status == 413  # in chunks
    monkeypatch.setattr(guards, "PATIENCE", 0.01)
    assert ask(client, "/v1/completions", b"{", Content_Length="2").status == 408
    monkeypatch.undo()
    assert queue_length(client) == 0


def test_a_request_opens_no_model_file_or_url(client, base):
    assert ask(client, "/v1/completions", SHORT | {"model": str(base)}).status == 404
    (file := base / "schema.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/x"
        for place in url, file.as_uri(), str(file):
            body = SHORT | {"json_schema": {"$ref": place}}
            assert ask(client, "/v1/completions", body).status == 400
            image = {"type": "image_url", "image_url": {"url": place}}
            body = {"model": "me/chat", "messages": [{"role": "user", "content": [image]}]}
            assert ask(client, "/v1/chat/completions", body).status == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_until_a_client_leaves(stream, monkeypatch):
    engines, step = set(), Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: engines.add(engine) or step(engine))
    with serving({"me/chat": chat_model()}, max_queue=2) as client:
        with connect(client) as connection:
            body = ENDLESS | {"n": 2, "stream": stream}
            connection.request("POST", "/v1/completions", json.dumps(body))
            wait_until(lambda: engines)
            with pytest.raises(openai.RateLimitError) as caught:
                client.completions.create(**SHORT)
            assert caught.value.response.headers["retry-after"] == "1"
        wait_until(lambda: queue_length(client) == 0)
        assert client.completions.create(**SHORT).usage.completion_tokens == 4
        assert not engines.pop().is_busy


def test_one_requests_failure_spares_the_others(client, monkeypatch, caplog):
    def fail(constraint, token):
        raise RuntimeError("a private detail")

    monkeypatch.setattr(Constraint, "advance", fail)
    request = SHORT | {"max_tokens": 150, "extra_body": {"min_new_tokens": 150}}
    expected = client.completions.create(**request).choices[0].text
    other = client.completions.create(**request, stream=True)
    with pytest.raises(openai.InternalServerError) as caught:
        client.completions.create(**SHORT, extra_body={"regex": "[a-z]+"})
    with pytest.raises(openai.APIError, match="RuntimeError"):
        list(client.completions.create(**SHORT, stream=True, extra_body={"regex": "[a-z]+"}))
    assert "".join(chunk.choices[0].text for chunk in other) == expected
    assert "private" not in str(caught.value) and "a private detail" in caplog.text


def test_a_failed_engine_leaves_no_one_waiting(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", lambda engine: 1 / 0)
        assert ask(client, "/v1/completions", SHORT).status == 500
    assert ask(client, "/v1/completions", SHORT).status == 200


def test_the_command_serves_adapters_and_drains_at_sigterm(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ZEROPOINT_BACKEND", "numpy")
    options, expected = {"max_new_tokens": 8, "min_new_tokens": 8}, {}
    for seed, name in enumerate(["one", "base", "two"]):
        model = ZeroPoint.from_pretrained("base")
        if name != "base":
            model.add_adapter(2, seed=seed)
            rng = np.random.default_rng(seed)
            for parameter in model.parameters():
                parameter.data += parameter.requires_grad * rng.normal(0, 0.3, parameter.shape)
            model.save_pretrained(name)
        expected[name] = model.generate("Say", **options)
    assert len(set(expected.values())) == 3

    command = command_line("serve", *expected, "--port", 0, "--api-key", "secret")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for x in process.stderr if (found := re.search(r"http\S+/v1", x)))
            client = openai.OpenAI(base_url=url, api_key="secret", max_retries=0)

            def stream(name, count):
                lengths = {"max_tokens": count, "extra_body": {"min_new_tokens": count}}
                return client.completions.create(model=name, prompt="Say", stream=True, **lengths)

            for name, chunks in {name: stream(name, 8) for name in expected}.items():
                assert "".join(chunk.choices[0].text for chunk in chunks) == expected[name]
            chunks = stream("base", 200)
            process.send_signal(signal.SIGTERM)
            assert list(chunks)[-1].choices[0].finish_reason == "length"
            assert process.wait() == 0 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def serve(*arguments):
    return CliRunner().invoke(zeropoint, ["serve", *map(str, arguments)])


def test_exposure_without_a_key_gets_a_warning(base, monkeypatch, caplog):
    class Exposed(socket.socket):
        """It claims an open address, and listens on none."""

        def getsockname(self):
            return "0.0.0.0", 8000

    monkeypatch.setattr(app, "listen", lambda host, port: Exposed())
    monkeypatch.setattr(app.uvicorn.Server, "run", lambda server, sockets: None)
    assert serve(base, "--host", "0.0.0.0", "--api-key", "secret").exit_code == 0
    assert "no --api-key" not in caplog.text
    assert serve(base, "--host", "0.0.0.0").exit_code == 0 and "no --api-key" in caplog.text


def test_faults_at_the_start(base, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Can't listen" in serve(base, "--port", taken.getsockname()[1]).stderr
    assert "--api-key" in serve(base, "--api-key", "").stderr
    assert "twice" in serve(base, base, "--port", 0).stderr
    (model := tiny_model()).tokenizer = None
    model.save_pretrained(tmp_path / "bare")
    assert "tokenizer.json" in serve(tmp_path / "bare", "--port", 0).stderr
