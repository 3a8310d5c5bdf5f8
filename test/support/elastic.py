"""Calls of the routes that move memory, and what the operating system says of it."""

from concurrent.futures import ThreadPoolExecutor

import psutil
from support.server import wait_until

MIB = 2**20
GREEDY = {"max_new_tokens": 20, "ignore_eos": True}


def post(server, route, status=200, **body):
    reply = server.http.post(route, json=body)
    assert reply.status_code == status, reply.text
    return reply.json()


def set_budget(server, budget_bytes, status=200):
    return post(server, "/memory_budget", status, budget_bytes=budget_bytes)


def budget(server):
    return server.http.get("/memory_budget").json()


def tenants(server):
    return {row["model"]: row for row in server.http.get("/tenants").json()["tenants"]}


def cached(reply):
    return reply["meta_info"]["cached_tokens"]


def ranks_rss(server):
    return sum(child.memory_info().rss for child in psutil.Process(server.process.pid).children())


def under_a_moving_budget(server, load):
    """Runs the load at once, while the budget goes to its floor and back every few steps. Also counts those turns."""
    whole, turns = budget(server)["budget_bytes"], 0
    post(server, "/pause_generation", mode="in_place")
    with ThreadPoolExecutor(len(load)) as pool:
        replies = [pool.submit(server.generate, prompt, **params) for prompt, params in load]
        server.wait_for(lambda stats: stats["waiting"] == len(load))

        def turn():
            nonlocal turns
            post(server, "/continue_generation")
            post(server, "/pause_generation", mode="in_place")
            turns += server.stats()["running"] > 0
            floor = budget(server)["floor_bytes"]
            assert set_budget(server, floor)["budget_bytes"] <= floor
            if turns % 2:  # A few steps on the smallest pools.
                post(server, "/continue_generation")
            assert set_budget(server, whole)["budget_bytes"] == whole
            return turns == 12 or all(reply.done() for reply in replies)

        wait_until(turn, timeout_s=240)
        post(server, "/continue_generation")
        return [reply.result() for reply in replies], turns
