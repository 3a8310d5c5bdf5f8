from concurrent.futures import ThreadPoolExecutor

import pytest
from support.browser import open_browser
from support.server import wait_until

NAME = '<img src=x onerror="document.title=1">'


@pytest.fixture
def browser():
    if (browser := open_browser()) is None:
        pytest.skip("needs chromium and chromedriver on PATH")
    yield browser
    browser.quit()


def test_the_page_shows_the_books_answers_a_prompt_and_notices_the_end(browser, launch, tiny_model):
    flags = "--api-key", "k", "--served-model-name", NAME, "--max-total-tokens", 1024, "--cpu-threads", 1
    server = launch(*flags, model=tiny_model)

    def shown(id):
        return browser.execute_script("return document.getElementById(arguments[0]).textContent", id)

    browser.get(server.url)
    wait_until(browser.find_element("id", "key").is_displayed)
    assert shown("ranks") == ""
    browser.find_element("id", "key").send_keys("k")
    wait_until(lambda: shown("model") == NAME and shown("health") == "healthy")
    assert browser.title == "ledgerserve" and "free 1,024" in shown("ranks")

    browser.find_element("id", "prompt").send_keys("Hello\n")
    wait_until(lambda: "tokens in" in shown("outcome"))
    assert shown("answer")
    wait_until(lambda: shown("ttft").endswith("s") and shown("output") != "0")

    server.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    with ThreadPoolExecutor() as pool:
        pool.submit(server.generate, [5], max_new_tokens=1)
        wait_until(lambda: "The head of the queue waits for pause" in shown("ranks"))
        kv = server.stats()["pools"]["kv"]
        share = browser.execute_script(
            "const width = (name) => document.querySelector(name).getBoundingClientRect().width;"
            "return width('.cached') / width('#ranks .bar')"
        )
        server.http.post("/continue_generation", json={}).raise_for_status()
    assert kv["cached"] and share == pytest.approx(kv["cached"] / 1024, abs=0.005)

    server.stop()
    wait_until(lambda: shown("health") == "unreachable")
