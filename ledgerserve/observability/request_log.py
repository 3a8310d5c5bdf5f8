"""--log-requests: a line when a prompt is submitted, and one when it has ended. Names and levels are SGLang's."""

import json
import logging
import re
import socket
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cache
from logging.handlers import TimedRotatingFileHandler
from pathlib import Path
from typing import Any

from ledgerserve.config.settings import Config
from ledgerserve.observability.logs import STDOUT, LineHandler
from ledgerserve.observability.records import Record
from ledgerserve.protocol.control import LogSettings
from ledgerserve.protocol.errors import ConfigError

Json = dict[str, Any]

_WITH_SAMPLING, _WITH_CONTENT, _UNCUT = 1, 2, 3
_MOST_ITEMS = 2048
_ROUTING_KEY = "x-smg-routing-key"
_SAMPLING_FIELDS = "temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty min_new_tokens"
_LABELS = {"request.received": "Receive", "request.finished": "Finish"}
_NOT_ASCII = re.compile(r"[^ -~]")


class RequestLog:
    def __init__(self, config: Config, decode: Callable[[Sequence[int]], str], number: int) -> None:
        self._model, self._decode = config.model_name, decode
        shared = config.tokenizer_worker_num > 1
        self._handlers = {_handler(target, number, shared) for target in config.log_requests_target or ["stdout"]}

    def received(self, record: Record, settings: LogSettings) -> None:
        self._write("request.received", record, settings, {})

    def finished(self, record: Record, settings: LogSettings) -> None:
        outs = [self._output(record, index, settings.log_requests_level) for index in range(record.choices)]
        self._write("request.finished", record, settings, {"out": outs if len(outs) > 1 else outs[0]})

    def _write(self, event: str, record: Record, settings: LogSettings, more: Json) -> None:
        now, fields = datetime.now(), dict[str, Any](rid=record.rid)
        if record.http:
            fields["request_id"] = record.http.request_id
            if routing_key := record.http.header(_ROUTING_KEY):
                fields["headers"] = {_ROUTING_KEY: routing_key}
        fields |= {"obj": self._input(record, settings.log_requests_level)} | more
        if settings.log_requests_format == "json":
            line = _escaped({"timestamp": now.isoformat(), "event": event} | fields)
        else:
            line = f"{_LABELS[event]}: {', '.join(f'{name}={_escaped(value)}' for name, value in fields.items())}"
        entry = logging.makeLogRecord({"msg": f"[{now:%Y-%m-%d %H:%M:%S}] {line}"})
        for handler in self._handlers:
            handler.handle(entry)

    def _input(self, record: Record, level: int) -> Json:
        """Images, grammars and the cache salt are never written."""
        sequence = record.sequence
        found: Json = {"rid": record.rid, "model": self._model, "stream": record.streaming}
        found |= {"prompt_tokens": len(sequence.tokens), "priority": sequence.priority}
        if record.adapter:
            found["lora_path"] = record.adapter
        if level >= _WITH_SAMPLING and sequence.pool is None:
            sampling = {name: getattr(sequence.sampling, name) for name in _SAMPLING_FIELDS.split()}
            sampling |= {"max_new_tokens": sequence.max_new_tokens, "n": record.choices}
            found["sampling_params"] = sampling | {"sampling_seed": sequence.sampling.seed}
            if level >= _WITH_CONTENT:
                found["sampling_params"]["stop"] = list(record.stops)
        if level < _WITH_CONTENT:
            return found
        if record.text is None:
            return found | self._tokens(sequence.tokens, "input_ids", level)
        text = record.text
        return found | {"text": _cut(text, level) if isinstance(text, str) else [_cut(one, level) for one in text]}

    def _output(self, record: Record, index: int, level: int) -> Json:
        timeline = record.timelines[index]
        started, end = timeline.started, timeline.finished
        assert end is not None
        info = {
            "id": record.rid,
            "finish_reason": {"type": end.reason} | ({"message": end.message} if end.message else {}),
            "prompt_tokens": len(record.sequence.tokens),
            "completion_tokens": len(timeline.output),
            "cached_tokens": started.cached_tokens if started else 0,
            "num_retractions": end.retractions,
            "dp_rank": started.dp_rank if started else None,
            "queue_time": timeline.admitted_s and timeline.admitted_s - record.submitted_s,
            "e2e_latency": timeline.ended_s - record.arrived_s,
        }
        shows_text = level >= _WITH_CONTENT and record.sequence.pool is None
        return (self._tokens(timeline.output, "output_ids", level) if shows_text else {}) | {"meta_info": info}

    def _tokens(self, ids: Sequence[int], name: str, level: int) -> Json:
        if level == _UNCUT or len(ids) <= _MOST_ITEMS:
            return {"text": _cut(self._decode(ids), level), name: list(ids)}
        head, tail = ids[: _MOST_ITEMS // 2], ids[-_MOST_ITEMS // 2 :]
        return {"text": _cut(f"{self._decode(head)}...{self._decode(tail)}", level), name: [*head, "...", *tail]}


def _cut(text: str, level: int) -> str:
    if level == _UNCUT or len(text) <= _MOST_ITEMS:
        return text
    return f"{text[: _MOST_ITEMS // 2]}...{text[-_MOST_ITEMS // 2 :]}"


def _escaped(value: object) -> str:
    """JSON in which every script stays readable, and nothing can break a line, turn it round or steer a terminal."""
    text = json.dumps(value, ensure_ascii=False)
    if text.isprintable():
        return text
    return _NOT_ASCII.sub(lambda found: found[0] if found[0].isprintable() else json.dumps(found[0])[1:-1], text)


@cache  # The models of a server share a file, which only one handler may rotate.
def _handler(target: str, number: int, shared: bool) -> logging.Handler:
    if target.lower() == "stdout":
        return LineHandler(STDOUT, shared=shared)
    try:
        (folder := Path(target).expanduser()).mkdir(parents=True, exist_ok=True)
        return TimedRotatingFileHandler(folder / f"{socket.gethostname()}_{number}.log", when="H", encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"--log-requests-target {target} cannot be written to: {error.strerror}.") from error
