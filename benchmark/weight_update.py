"""A trainer's update over gloo, against its bound: twice the bare broadcast, plus one packing of the weights."""

import multiprocessing
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from benchmark.harness import Server, ledgerserve, median_and_range, model_folder, run_script, script_parser, table
from ledgerserve.architectures.files import weight_files
from ledgerserve.architectures.reader import read_model_spec
from ledgerserve.config.settings import Config
from ledgerserve.model_executor.updates.repacker import Repacker
from ledgerserve.model_executor.worker import Worker

Tensors = dict[str, torch.Tensor]
GROUP, BUCKET_BYTES = "benchmark", 32 << 20
JOINING = {"master_address": "127.0.0.1", "rank_offset": 1, "world_size": 2, "group_name": GROUP, "backend": "gloo"}


def gloo_group(port: int, listener: socket.socket | None = None) -> Any:
    """Of two ranks. Rank 0 has the listener."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    c10d: Any = dist
    fd = listener.detach() if listener else None
    store = c10d.TCPStore("127.0.0.1", port, 2, is_master=fd is not None, master_listen_fd=fd)
    for prefix in (GROUP, f"{GROUP}/", "cpu/"):
        store = c10d.PrefixStore(prefix, store)
    return c10d.ProcessGroupGloo(store, int(fd is None), 2)


def host_group(invite: Callable[[int], object]) -> Any:
    listener = socket.create_server(("127.0.0.1", 0))
    invite(port := listener.getsockname()[1])
    return gloo_group(port, listener)


def broadcast(group: Any, tensors: Tensors) -> None:
    for tensor in tensors.values():
        group.broadcast(tensor, 0).wait()


def read_weights(model: str) -> Tensors:
    files = weight_files(model_folder(model))
    return {name: tensor for file in files for name, tensor in load_file(file, backend="pread").items()}


def bare_receiver(model: str, port: int, rounds: int) -> None:
    """It receives into tensors that are already in memory, and does nothing with them."""
    tensors, group = read_weights(model), gloo_group(port)
    for _ in range(rounds):
        broadcast(group, tensors)
        group.barrier().wait()


def packing(model: str, tensors: Tensors) -> Callable[[], None]:
    """From tensors in memory into memory that is resident, with the server's threads."""
    folder, config = model_folder(model), Config(max_total_tokens=64)
    worker = Worker(config, read_model_spec(folder, config), folder, folder, lambda done, total: None)
    assert worker.load_record is not None
    return partial(Repacker(worker.backend, worker.load_record).stage, tensors, pack=True)


def buckets(tensors: Tensors, size: float) -> list[Tensors]:
    found, room = list[Tensors](), 0.0
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            found.append({})
            room = size
        found[-1][name] = tensor
        room -= tensor.nbytes
    return found


def update(server: Server, threads: ThreadPoolExecutor, group: Any, calls: list[Tensors]) -> None:
    """Until the last reply, after which the server serves the new weights."""
    for tensors in calls:
        dtypes, shapes = zip(*((str(one.dtype), one.shape) for one in tensors.values()), strict=True)
        body = {"group_name": GROUP, "names": list(tensors), "dtypes": dtypes, "shapes": shapes}
        reply = threads.submit(server.call, "/update_weights_from_distributed", body)
        broadcast(group, tensors)
        reply.result()


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def main() -> None:
    args = script_parser("weight_update", __doc__, rounds=7).parse_args()
    tensors, process = read_weights(args.model), multiprocessing.get_context("spawn").Process
    with ledgerserve(args.model) as server, ThreadPoolExecutor(1) as threads:
        ours = host_group(
            lambda port: threads.submit(server.call, "/init_weights_update_group", JOINING | {"master_port": port})
        )
        bare = host_group(
            lambda port: process(target=bare_receiver, args=(args.model, port, args.rounds + 1), daemon=True).start()
        )

        def bare_broadcast() -> None:
            broadcast(bare, tensors)
            bare.barrier().wait()

        sizes = {"One call": float("inf"), f"Buckets of {BUCKET_BYTES >> 20} MiB": BUCKET_BYTES, "A tensor a call": 0}
        actions = {"Bare broadcast": bare_broadcast, "Packing": packing(args.model, tensors)}
        actions |= {
            name: partial(update, server, threads, ours, buckets(tensors, size)) for name, size in sizes.items()
        }
        _, *rounds = [{name: seconds(action) for name, action in actions.items()} for _ in range(args.rounds + 1)]
    rows = [[name, median_and_range([1000 * one[name] for one in rounds]), ""] for name in actions]
    for row in rows[2:]:
        row[2] = median_and_range([one[row[0]] / (2 * one["Bare broadcast"] + one["Packing"]) for one in rounds], 2)
    print(table(["", "Milliseconds", "Of the bound"], rows))


if __name__ == "__main__":
    run_script(main)
