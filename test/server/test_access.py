"""One server as it stands in production: TLS, keys, a root path and CORS. And what its access log says."""

import http.server
import json
import re
import threading

import httpx
import pytest
from support.browser import open_browser
from support.certificates import make_certificate, trusting
from support.dialects import backtracking
from support.server import wait_until

KEY, ADMIN_KEY, PASSWORD = "user-sesame", "admin-sesame", "pem-sesame"
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
SHORT = {"text": "my private prompt", "sampling_params": {"max_new_tokens": 2}}
LONG = {"text": "a", "stream": True, "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True}}


@pytest.fixture(scope="module")
def site():
    """The port of an empty page. The server allows it as `localhost`, and not as 127.0.0.1."""

    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<title>site</title>")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Page) as pages:
        threading.Thread(target=pages.serve_forever, daemon=True).start()
        yield pages.server_port
        pages.shutdown()


@pytest.fixture(scope="module")
def served(launch_for_module, tiny_model, tmp_path_factory, site):
    folder = tmp_path_factory.mktemp("tls")
    certificate = make_certificate(folder / "tls.crt", folder / "tls.key", PASSWORD)
    server = launch_for_module(
        *("--ssl-certfile", certificate, "--ssl-keyfile", folder / "tls.key", "--ssl-keyfile-password", PASSWORD),
        *("--api-key", KEY, "--admin-api-key", ADMIN_KEY, "--fastapi-root-path", "/llm"),
        *("--allowed-origins", json.dumps([f"http://localhost:{site}"]), "--max-total-tokens", "8k"),
        *("--uvicorn-access-log-exclude-prefixes", "/ping", "/flush", "/ledger", "--cpu-threads", 1),
        model=tiny_model,
        verify=trusting(certificate),
    )
    yield server
    assert "sesame" not in server.log + server.http.get("/server_info").text
    assert "private" not in server.log and "Traceback" not in server.log


@pytest.fixture(scope="module")
def browser():
    if (browser := open_browser()) is None:
        pytest.skip("needs chromium and chromedriver on PATH")
    yield browser
    browser.quit()


def line_of(server, reply):
    mark = f" id={reply.headers['x-request-id']}"
    (line,) = wait_until(lambda: [line for line in server.log.splitlines() if mark in line])
    return line


def test_a_request_has_one_line_and_its_id_is_echoed(served):
    reply = served.http.post(f"/generate?api_key={KEY}", json=SHORT, headers={"X-Request-Id": "from-the-proxy.1"})
    pattern = r'.* INFO 127.0.0.1:\d+ - "POST /generate HTTP/1.1" 200 [\d.]+ms id=from-the-proxy.1'
    assert served.url.startswith("https://") and re.fullmatch(pattern, line_of(served, reply))
    offers = {}, {"X-Request-Id": 'x" 200 id=forged'}, {"X-Request-Id": "a" * 201}, {"X-Request-Id": b"\x85"}
    made = {served.http.head("/health", headers=offer).headers["x-request-id"] for offer in offers}
    assert len(made) == 4 and all(re.fullmatch("[0-9a-f]{32}", one) for one in made)


def test_every_failure_is_logged_with_its_cause_and_without_the_users_text(served):
    chat = {"messages": [{"role": "private", "content": "private"}], "max_tokens": 1}
    for reply, status, words in (
        (served.http.post("/v1/chat/completions", json=chat), 400, "role"),
        (served.http.post("/v1/messages", json=chat), 400, "role"),
        (served.http.get("/ledger", headers={"Authorization": "Bearer wrong-sesame"}), 401, "Unauthorized"),
        (served.http.get("/a%0A2030 ERROR%1B[2J"), 404, "/a%0A2030%20ERROR%1B[2J"),
        (served.http.get("/health?key=sesame", headers={"X": "a" * 2**16}), 431, "64 KiB"),
    ):
        assert reply.status_code == status
        assert re.search(f" WARNING .* {status} .* error=", line := line_of(served, reply)) and words in line


def test_a_stream_that_does_not_end_well_says_so(served):
    with served.http.stream("POST", "/generate", json=LONG) as reply:
        next(reply.iter_lines())
    assert line_of(served, reply).endswith("(the client left)")
    reply = served.http.post("/v1/completions", json={"prompt": "a", "stream": True} | backtracking(served))
    assert re.search(r' WARNING .* 200 .* error="`stop_regex` takes too long', line_of(served, reply))


def test_every_admin_route_logs_its_action_and_its_refusal(served):
    paths = served.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method, about in paths[path].items() if "admin" in about["tags"]]
    assert len(routes) > 8
    for method, path in routes:
        assert " admin=refused " in line_of(served, served.http.request(method, path))
    assert line_of(served, served.http.post("/flush_cache?timeout=9", headers=ADMIN)).endswith('{"timeout": "9"}')
    body = {"model_path": "/nowhere\n", "hf_token": "sesame", "from": "s3://me:sesame@host", "more": {"a": "sesame"}}
    line = line_of(served, served.http.post("/update_weights_from_disk", json=body, headers=ADMIN))
    assert r'admin={"model_path": "/nowhere\n"' in line and 'error="The old weights stay.' in line


def test_probes_need_no_key_and_can_be_left_out_of_the_log(served):
    quiet = [served.http.request(method, "/ping", headers={"Authorization": ""}) for method in ("GET", "POST")]
    line_of(served, served.http.get("/health"))
    assert all(reply.status_code == 200 and reply.headers["x-request-id"] not in served.log for reply in quiet)


def test_routes_answer_with_the_root_path_and_without(served):
    assert served.http.get("/llm/health", headers={"Authorization": ""}).status_code == 200
    assert served.http.post("/llm/flush_cache").status_code == 401
    assert served.http.post("/llm/v1/messages", json={}).json()["type"] == "error"
    assert served.http.get("/llmhealth").status_code == 404
    assert served.http.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]


def test_the_status_page_stays_under_the_root_path(served, browser):
    browser.get(f"{served.url}/llm")
    wait_until(browser.find_element("id", "key").is_displayed)
    browser.find_element("id", "key").send_keys(KEY)
    wait_until(lambda: "free" in browser.find_element("id", "ranks").text)
    asked = browser.execute_script("return performance.getEntriesByType('resource').map((one) => one.name)")
    assert asked and all(url.startswith(f"{served.url}/llm/") for url in asked)


FETCH = """
const [url, key, body, done] = arguments;
const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json", "X-Stainless-Lang": "js" };
fetch(url, key ? { method: "POST", headers, body: JSON.stringify(body) } : { method: "POST", mode: "no-cors" })
  .then(async (reply) => done([reply.status, reply.headers.get("x-request-id"), await reply.text()]), () => done(null));
"""


def test_only_an_allowed_page_reads_replies_and_none_commands(served, browser, site):
    def fetch(route, key=KEY, body=SHORT):
        return browser.execute_async_script(FETCH, served.url + route, key, body)

    browser.get(f"http://localhost:{site}")
    status, request_id, text = fetch("/generate", body=SHORT | {"stream": True})
    assert status == 200 and request_id and text.endswith("data: [DONE]\n\n")
    assert [fetch("/generate", "wrong")[0], fetch("/generate", body={})[0]] == [401, 400]
    assert fetch("/pause_generation", ADMIN_KEY, {}) is None
    fetch("/pause_generation", key=None)
    wait_until(lambda: re.search('"POST /pause_generation HTTP/1.1" 403', served.log))
    browser.get(f"http://127.0.0.1:{site}")
    assert fetch("/generate") is None


def test_cors_is_off_by_default_and_an_origin_alone_closes_admin_routes(tiny_server):
    page = {"Origin": "http://site.example"}
    preflight = tiny_server.http.options("/generate", headers=page | {"Access-Control-Request-Method": "POST"})
    for reply in (preflight, tiny_server.http.get("/v1/models", headers=page)):
        assert not [name for name in reply.headers if name.startswith("access-control")]
    assert tiny_server.http.post("/flush_cache", headers=page).status_code == 403
    assert httpx.post(f"{tiny_server.url}/continue_generation", headers={"Origin": tiny_server.url}).status_code == 200
