import contextlib
import http.client
import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.export.variants import SENTENCES
from tests.helpers import Job
from transformer.cli.main import main

HEADERS = {"Authorization": "Bearer sesame", "Content-Type": "application/json"}
SLOW = {"texts": SENTENCES[:40], "beam": 16, "min_length": 31}


class Server(Job):
    def __init__(self, model, *flags):
        super().__init__("serve", "--model", model, "--port", 0, "--api-key", "sesame", *flags)
        self.wait_until(lambda: "Serving on" in self.output())
        self.port = int(re.search(r"http://127\.0\.0\.1:(\d+)", self.output())[1])

    def send(self, path, body=None, headers=HEADERS):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, *arguments):
        return answer_on(self.send(*arguments))

    def translate(self, body, headers=HEADERS):
        status, text = self.ask("/translate", body, headers)
        return status, json.loads(text)

    def metric(self, name):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        return sum(one.value for family in families for one in family.samples if one.name == name)


def answer_on(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")


@pytest.fixture(scope="module")
def server(trained_run):
    server = Server(trained_run, "--max-body-bytes", 9000, "--max-texts", 40, "--beam", 4)
    yield server
    server.kill()
    assert "Traceback" not in server.output()


def test_concurrent_clients_get_the_translators_text_beside_bad_ones(server, translator):
    bodies = [
        {"texts": [line], "beam": 0 if at % 5 == 4 else 2} for at, line in enumerate(SENTENCES[:60])
    ]
    with ThreadPoolExecutor(20) as clients:
        answers = list(clients.map(server.translate, bodies))
    for body, answer, text in zip(bodies, answers, translator.translate(SENTENCES[:60], beam=2)):
        assert answer == (200, {"translations": [text]}) if body["beam"] else answer[0] == 422
    assert server.metric("mindseq_batch_texts_sum") >= 48


def test_options_reach_the_search(server, translator):
    texts, options = [SENTENCES[0], "", " ".join(SENTENCES[:9])], {"temperature": 2, "seed": 1}
    status, answer = server.translate(
        {"texts": texts, "n_best": 2, "target_prefix": "Wir", **options}
    )
    expected = translator.translate_n_best(texts, 2, target_prefix="Wir", **options)
    assert (status, answer["cut"]) == (200, [2])
    assert [[one["text"] for one in own] for own in answer["n_best"]] == [
        [one.text for one in own] for own in expected
    ]
    assert server.translate({"texts": []}) == (200, {"translations": []})


@pytest.mark.parametrize(
    ("body", "status", "detail"),
    [
        ({"texts": ["a" * 9000]}, 413, "9,000 bytes"),
        (iter([b" " * 5000] * 2), 413, "9,000 bytes"),  # in chunks, with no length given
        ({"texts": ["a"] * 41}, 422, "limit is 40"),
        ({"texts": ["a"], "beam": 17}, 422, "limit is 16"),
        ({"texts": ["a"], "samples": 17}, 422, "limit is 16"),
        ({"texts": "a"}, 422, "texts"),
        ({"texts": ["a"], "beams": 2}, 422, "beams"),
        ({"texts": ["\ud800"]}, 422, "Unicode"),
        ({"texts": ["a"], "temperature": float("nan")}, 422, "temperature"),
        ({"texts": ["a"], "tag": "<de>"}, 422, "tag"),
        (b'{"texts": [', 422, "should be JSON"),
        (b"\xff\xfe{", 422, "should be JSON"),
        (b"[" * 8000, 422, "should be JSON"),
    ],
    ids=lambda one: str(one)[:30] if isinstance(one, (dict, bytes)) else "",
)
def test_a_bad_request_is_told_why(server, body, status, detail):
    found, answer = server.translate(body)
    assert found == status and detail in answer["detail"]


def test_only_translating_needs_the_key(server):
    for key in ({}, {"Authorization": "Bearer sesam"}, {"X-API-Key": "ä"}):
        assert server.translate({"texts": ["a"]}, key)[0] == 401
    assert server.ask("/health", None, {}) == (200, '{"status":"ok"}')


def test_the_pages_have_no_outside_assets(server):
    for page in ("/", "/docs"):
        status, text = server.ask(page)
        assert status == 200 and "//" not in text
        for asset in re.findall(r'(?:src|href)="(/[^"]+)"', text):
            assert server.ask(asset)[0] == 200
    described = json.loads(server.ask("/openapi.json")[1])
    assert described["paths"]["/translate"]["post"]["responses"].keys() >= {"200", "413", "503"}


def test_a_client_that_leaves_harms_nothing(server, translator):
    server.send("/translate", SLOW).close()
    server.send("/translate", b'{"te', {**HEADERS, "Content-Length": "50"}).close()
    answer = server.translate({"texts": SENTENCES[:1]})
    assert answer == (200, {"translations": translator.translate(SENTENCES[:1])})


@pytest.mark.slow
def test_a_full_queue_refuses_and_sigterm_finishes_what_is_in_hand(trained_run):
    server = Server(trained_run, "--max-queue", 4)
    try:
        sent = [server.send("/translate", {**SLOW, "texts": SENTENCES[:64]}) for _ in range(5)]
        server.wait_until(lambda: server.metric("mindseq_requests_total"))  # the refusal
        server.send_signal(signal.SIGTERM)
        assert sorted(answer_on(one)[0] for one in sent) == [200] * 4 + [503]
        server.expect(0)
    finally:
        server.kill()


def test_a_taken_port_and_bad_flags_are_explained(trained_run, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = ["serve", "--model", str(trained_run), "--port", str(taken.getsockname()[1])]
        assert main(command) == main([*command, "--api-key", ""]) == 2
        assert main([*command, "--max-beam", "3"]) == 2
    errors = capsys.readouterr().err
    assert (
        "cannot listen on 127.0.0.1" in errors
        and "key is empty" in errors
        and "Lower --beam" in errors
    )
