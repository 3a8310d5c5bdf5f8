"""Faults that strike a replica in the middle of its work, and what a server says of its replicas."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

from support.server import wait_until

POISON = [9] * 17
# Loaded by every process of a server.
_FAULTS = """
import os, sys

if "ledgerserve.runtime.rank_main" in sys.orig_argv:
    from ledgerserve.scheduler.scheduler import Scheduler

    commit, trap, poison, countdown = Scheduler.commit, {trap!r}, {poison}, []

    def committing(self, result):
        if any(list(run.request.tokens[:-5]) == poison for run in self.running):
            os._exit(3)
        try:
            with open(trap) as file:
                steps, signal = map(int, file.read().split())
            os.remove(trap)
            countdown[:] = [signal] + [0] * steps
        except FileNotFoundError:
            pass
        if countdown and (signal := countdown.pop()):
            os.kill(os.getpid(), signal)
        commit(self, result)

    Scheduler.commit = committing
"""


class Faults:
    """In `env`, a replica crashes when it has sampled five tokens for the prompt POISON."""

    def __init__(self, folder):
        self._trap = folder / "trap"
        (folder / "sitecustomize.py").write_text(_FAULTS.format(trap=str(self._trap), poison=POISON))
        self.env = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *_own_path()])}

    def strike(self, signal, after_steps):
        """The next replica that takes a step."""
        self._trap.write_text(f"{after_steps} {int(signal)}")


def _own_path():
    return filter(None, [os.environ.get("PYTHONPATH")])


def replicas(server):
    return server.http.get("/server_info").json()["replicas"]


def states(server):
    return [one["state"] for one in replicas(server)]


def restarts(server):
    return sum(one["restarts"] for one in replicas(server))


def wait_for_restarts(server, count):
    wait_until(lambda: restarts(server) >= count and set(states(server)) == {"serving"}, 240, "the restart")
    assert restarts(server) == count


def kill(server, rank):
    before = restarts(server)
    server.rank(rank).kill()
    wait_until(lambda: restarts(server) > before or "failed" in states(server), what="the loss")


def metric(server, name):
    return sum(map(float, re.findall(rf"^{name}{{.*}} (\S+)$", server.http.get("/metrics").text, re.MULTILINE)))


def in_one_batch(server, requests):
    """Posts (route, body) pairs during a pause, in order. Gives the responses."""
    server.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = []
        for route, body in requests:
            before = server.stats()["waiting"]
            replies.append(pool.submit(server.http.post, route, json=body))
            server.wait_for(lambda stats, before=before: stats["waiting"] > before or replies[-1].done())
        server.http.post("/continue_generation", json={}).raise_for_status()
        return [reply.result() for reply in replies]


def content(response):
    """All of a reply but what depends on the time, the place and the cache."""

    def lasting(value):
        if isinstance(value, dict):
            passing = "id|created|dp_rank|.*latency|.*_ts|.*_time|cached_tokens.*|num_retractions|spec_.*"
            return {key: lasting(part) for key, part in value.items() if not re.fullmatch(passing, key)}
        return list(map(lasting, value)) if isinstance(value, list) else value

    assert response.status_code == 200, response.text
    return lasting(response.json())
