"""The facts of one HTTP reply, whole or streamed. A refusal is no exception: it gives other facts."""

import json

from compatibility.facts import shape


def facts_of(case, reply):
    request, media = reply.request, reply.headers.get("content-type", "nothing").partition(";")[0]
    path = "/v1/models/{model}" if request.url.path.startswith("/v1/models/") else request.url.path
    where = f"reply {request.method} {path} ({case})"
    yield f"{where} status {reply.status_code} with {media}"
    if media == "application/json" and path != "/openapi.json":
        yield from shape(f"{where} $", reply.json())
    elif media == "text/event-stream":
        for frame in filter(None, reply.text.split("\n\n")):
            parts = dict(line.partition(": ")[::2] for line in frame.split("\n"))
            if parts.get("data") == "[DONE]":
                yield f"{where} event [DONE]"
            elif "data" in parts:
                yield from shape(f"{where} event {parts.get('event', 'data')} $", json.loads(parts["data"]))


def ask(server, case, route, body=None, method="POST", **options):
    return facts_of(case, server.http.request(method, route, json=body, **options))
