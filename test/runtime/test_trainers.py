"""Real trainers' calls, over gloo, against real servers."""

import base64
import pickle
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from support.checkpoints import tiny_checkpoint
from support.elastic import GREEDY, cached, post
from support.same_bits import bits
from support.server import wait_until
from support.trainer import (
    DESTROY,
    DISTRIBUTED,
    INIT,
    TENSOR,
    Trainer,
    answer,
    buckets,
    described,
    serialized,
    tensors_of,
)
from support.workers import random_tokens

PROMPT, NORM = random_tokens(60), "model.norm.weight"
PAUSE, CONTINUE, DISK = "/pause_generation", "/continue_generation", "/update_weights_from_disk"
RELEASE, RESUME = "/release_memory_occupation", "/resume_memory_occupation"
LONG = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 900, "ignore_eos": True, "n": 16}}
FLAGS = "--max-total-tokens", "16k", "--cpu-threads", 1


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [tiny_checkpoint(tmp_path_factory.mktemp("m"), seed=seed, tie_word_embeddings=True) for seed in (0, 1)]


@pytest.fixture(scope="module")
def new(folders):
    return tensors_of(folders[1])


def said(server):
    return bits(server.generate(PROMPT, **GREEDY))


def with_expectations(server, folders):
    """`old` and `new` are what it says on each folder's weights. It is left with the old."""
    post(server, DISK, model_path=str(folders[1]))
    server.new = said(server)
    post(server, DISK, model_path=str(folders[0]))
    server.old = said(server)
    assert server.old != server.new
    return server


@pytest.fixture(scope="module")
def shared(launch_for_module, folders):
    server = launch_for_module(*FLAGS, "--weight-version", "first", "--dist-timeout", 8, model=folders[0])
    assert server.generate(PROMPT)["meta_info"]["weight_version"] == "first"
    return with_expectations(server, folders)


@pytest.fixture(scope="module")
def trainer(shared):
    with Trainer(shared.http, name="update_weight_group") as trainer:
        yield trainer


@pytest.fixture
def server(shared, folders):
    post(shared, DISK, model_path=str(folders[0]), weight_version="0")
    return shared


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as pool:
        yield pool


def held(server, threads):
    """A request that must wait."""
    reply = threads.submit(said, server)
    wait_until(lambda: reply.done() or server.http.get("/tenants").json()["tenants"][0]["waiting"])
    assert not wait([reply], 0.1).done
    return reply


def test_areals_calls(server, trainer, new, threads):
    """It pauses, which aborts its rollouts, and afterwards asks for the rest of each."""
    post(server, PAUSE, mode="in_place")
    rollout = threads.submit(server.generate, PROMPT, **GREEDY)
    server.wait_for(lambda stats: stats["waiting"])
    post(server, PAUSE)
    meta = rollout.result()["meta_info"]
    assert (meta["finish_reason"]["type"], meta["output_token_logprobs"]) == ("abort", [])
    for bucket in buckets(new | {"lm_head.weight": new["model.embed_tokens.weight"]}, 4):
        trainer.send(bucket, abort_all_requests=True)
    post(server, CONTINUE)
    reply = server.generate(PROMPT, **GREEDY)
    assert (bits(reply), cached(reply)) == (server.new, 0)
    assert server.http.get("/health").status_code == 200


def test_slimes_calls_with_gpus_of_its_own(server, trainer, new):
    said(server)
    post(server, PAUSE)
    assert server.http.get("/flush_cache").status_code == 200
    for bucket in (*buckets(new, 7), {}):
        trainer.send(bucket, flush_cache=False, weight_version="1", load_format="flattened_bucket")
    post(server, CONTINUE)
    reply = server.generate(PROMPT, **GREEDY)
    assert bits(reply) == server.new
    assert reply["meta_info"]["weight_versions"] == [{"version": "1", "start": 0, "end": 20}]
    assert server.http.get("/get_weight_version").json() == {"weight_version": "1"}


@pytest.mark.parametrize("route", [DISK, DISTRIBUTED, TENSOR])
def test_slimes_calls_with_shared_gpus(server, trainer, folders, new, threads, tmp_path, route):
    post(server, DISK, model_path=str(shutil.copytree(folders[0], tmp_path / "step")))
    shutil.rmtree(tmp_path / "step")
    for _ in range(2):
        post(server, RELEASE)
        post(server, RESUME, tags=["weights"])
        post(server, PAUSE)
        if route == DISK:
            post(server, DISK, model_path=str(folders[1]))
        for bucket in buckets(new, 9) if route != DISK else ():
            trainer.send(bucket) if route == DISTRIBUTED else post(server, TENSOR, **serialized(bucket))
        post(server, CONTINUE)
        post(server, RESUME, tags=["kv_cache", "cuda_graph"])
        assert said(server) == server.new


def test_after_a_sleep_requests_wait_for_every_tensor(server, trainer, new, threads):
    trainer.send(new)
    post(server, RELEASE)
    post(server, RESUME)
    first, last = buckets(new, len(new) - 1)
    assert "lacks weights" in trainer.send(first)
    reply = held(server, threads)
    assert "lacks weights" in post(server, CONTINUE, 400)["error"]["message"]
    assert (server.http.get("/ready").status_code, server.http.get("/health").status_code) == (503, 200)
    trainer.send(last)
    assert reply.result() == server.new


def test_without_a_pause_requests_wait_between_the_buckets(server, trainer, new, threads):
    first, *others = buckets(new, 1)
    assert "Requests wait" in trainer.send(first)
    reply = held(server, threads)
    for bucket in others:
        trainer.send(bucket)
    assert reply.result() == server.new


@pytest.mark.parametrize("end", [CONTINUE, "/end_weight_update"])
def test_the_trainer_may_end_an_update_of_only_some_tensors(server, folders, new, threads, end):
    post(server, "/begin_weight_update")
    reply = held(server, threads)
    post(server, TENSOR, **serialized({NORM: new[NORM]}))
    post(server, end)
    assert reply.result() not in (server.old, server.new)
    post(server, TENSOR, **serialized({NORM: tensors_of(folders[0])[NORM]}))
    post(server, "/update_weight_version", new_version="back", abort_all_requests=False)
    assert said(server) == server.old


def test_each_token_has_the_version_of_its_weights(server, new):
    events = (event for event in server.events("/generate", LONG) if event["index"] == 0)
    next(events)
    post(server, PAUSE, mode="in_place")
    post(server, TENSOR, **serialized(new), weight_version="1")
    post(server, CONTINUE)
    spans = next(spans for event in events if len(spans := event["meta_info"]["weight_versions"]) > 1)
    assert [span["version"] for span in spans] == ["0", "1"] and 0 == spans[0]["start"] < spans[0]["end"]
    assert spans[0]["end"] == spans[1]["start"] < spans[1]["end"]
    assert post(server, "/update_weight_version", new_version="2")["new_version"] == "2"
    meta = list(events)[-1]["meta_info"]
    assert (meta["finish_reason"]["type"], meta["weight_version"]) == ("abort", "1")
    assert meta["weight_versions"][-1]["end"] == meta["completion_tokens"]
    assert server.generate(PROMPT)["meta_info"]["weight_version"] == "2"


def test_a_refused_first_bucket_leaves_the_old_weights_and_the_group_in_step(server, trainer, new):
    for bad in {"lm_head.bias": new[NORM]}, {NORM: new[NORM][1:]}, {NORM: new[NORM] * torch.nan}:
        assert "The old weights stay" in trainer.send(new | bad, 400, weight_version="1")
        assert said(server) == server.old
    trainer.send(new)
    assert said(server) == server.new


@pytest.mark.parametrize("fault", ["dies", "sends too much", "sends too little", "stalls"])
def test_an_update_that_fails_halfway_leaves_the_server_paused(server, trainer, new, threads, fault):
    first, rest = buckets(new, len(new) - 1)
    with Trainer(server.http, name="faulty") as faulty:
        faulty.send(first)
        failing = faulty.post(DISTRIBUTED, **described(rest), weight_version="1")
        if fault == "dies":
            faulty.die()
        elif fault != "stalls":
            faulty.broadcast(tensor.to(torch.float64 if "much" in fault else torch.float16) for tensor in rest.values())
        assert "failed halfway, so the server stays paused" in answer(failing.result(), 400)
    reply = held(server, threads)
    assert "failed halfway" in post(server, CONTINUE, 400)["error"]["message"]
    assert "failed halfway" in server.http.get("/ready").text and server.http.get("/health").status_code == 200
    assert server.http.get("/model_info").json()["weight_version"] == "0"
    assert "failed halfway" in trainer.send(rest) and not reply.done()
    trainer.send(first)
    assert reply.result() == server.new


def test_it_serves_while_it_waits_for_a_trainer_that_never_comes(server, threads):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        body = {"master_address": "localhost", "master_port": silent.getsockname()[1], "rank_offset": 1}
        joining = threads.submit(server.http.post, INIT, json=body | {"world_size": 2})
        assert said(server) == server.old and not joining.done()
        assert "silent for 8 s (--dist-timeout)" in answer(joining.result(), 400)


def test_bad_calls_are_refused_at_once(server, trainer, new):
    group = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
    pickled = [base64.b64encode(pickle.dumps(list(new))).decode()]
    for route, body, reason in (
        (INIT, group | {"master_address": "trainer.invalid"}, "--weight-update-allowed-hosts"),
        (INIT, group | {"backend": "nccl"}, "gloo"),
        (INIT, group | {"master_port": "70000"}, "`master_port`"),
        (INIT, group | {"rank_offset": 2}, "at least 3"),
        (INIT, group | {"pp_rank": 1}, "`pp_rank`"),
        (INIT, group | {"group_name": trainer.name}, "already"),
        (DESTROY, {}, "no group"),
        (DISTRIBUTED, described(new), "no group"),
        (DISTRIBUTED, described(new) | {"dtypes": []}, "for every tensor"),
        (TENSOR, {"serialized_named_tensors": pickled}, "pickle is never read"),
        (TENSOR, {"serialized_named_tensors": pickled, "load_format": "flattened_bucket"}, "never read"),
        (TENSOR, {"serialized_named_tensors": ["é"]}, "base64"),
    ):
        assert reason in answer(server.http.post(route, json=body), 400)
    assert said(server) == server.old


@pytest.mark.parametrize("flags", [("--tp", 2), ("--dp", 2)], ids=str)
def test_every_rank_joins_and_takes_its_share(launch, folders, new, flags):
    server = with_expectations(launch(*FLAGS, *flags, model=folders[0]), folders)
    with Trainer(server.http, ranks=2) as trainer:
        for bucket in buckets(new, 5):
            trainer.send(bucket)
    assert [bits(reply) for reply in server.generate(PROMPT, **GREEDY, n=2)] == [server.new] * 2


def test_areals_group_for_each_stage(launch, folders, new):
    server = with_expectations(launch(*FLAGS, "--pp", 2, model=folders[0]), folders)
    late = {name: tensor for name, tensor in new.items() if ".layers.1." in name or name == NORM}
    with Trainer(server.http, name="g_0", pp_rank=0) as first, Trainer(server.http, name="g_1", pp_rank=1) as second:
        post(server, PAUSE)
        first.send({name: tensor for name, tensor in new.items() if name not in late})
        second.send(late)
        assert "only one of the pipeline stages" in post(server, CONTINUE, 400)["error"]["message"]
        second.send({"lm_head.weight": new["model.embed_tokens.weight"]})
    assert said(server) == server.new
