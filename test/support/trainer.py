"""A trainer's side of the routes for weights. It makes its group as AReaL and slime do, and binds only loopback."""

import base64
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save
from torch.distributed import distributed_c10d as c10d

TIMEOUT = timedelta(seconds=240)
INIT, DESTROY = "/init_weights_update_group", "/destroy_weights_update_group"
DISTRIBUTED, TENSOR = "/update_weights_from_distributed", "/update_weights_from_tensor"


def tensors_of(folder):
    return load_file(folder / "model.safetensors", backend="pread")


def buckets(tensors, size):
    items = list(tensors.items())
    return [dict(items[at : at + size]) for at in range(0, len(items), size)]


def described(tensors):
    return {
        "names": list(tensors),
        "dtypes": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
        "shapes": [list(tensor.shape) for tensor in tensors.values()],
    }


def serialized(tensors):
    return {"serialized_named_tensors": [base64.b64encode(save(tensors)).decode()], "load_format": "safetensors"}


def answer(reply, status=200):
    assert (reply.status_code, reply.json()["success"]) == (status, status == 200), reply.text
    return reply.json()["message"]


class Trainer:
    """Rank 0 of a group with so many ranks of a server. `http` is a client of that server."""

    def __init__(self, http, ranks=1, name="weight_update_group", **fields):
        self.http, self.name, self._threads = http, name, ThreadPoolExecutor(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        listener = socket.create_server(("127.0.0.1", 0))
        port, size = listener.getsockname()[1], 1 + ranks
        body = {"master_address": "127.0.0.1", "master_port": str(port), "rank_offset": 1, "world_size": size}
        joining = self.post(INIT, **body, backend="gloo", **fields)
        store = dist.TCPStore("127.0.0.1", port, size, True, TIMEOUT, master_listen_fd=listener.detach())
        store = dist.PrefixStore(name, store)
        self.group, _ = c10d._new_process_group_helper(size, 0, [], "gloo", store, group_name=name, timeout=TIMEOUT)
        c10d._world.pg_group_ranks[self.group] = {rank: rank for rank in range(size)}
        answer(joining.result())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.post(DESTROY).result()
        self.die()

    def post(self, route, **body):
        """Gives a future, since the call stays open while we join or broadcast."""
        return self._threads.submit(self.http.post, route, json={"group_name": self.name} | body)

    def broadcast(self, tensors):
        for work in [dist.broadcast(tensor, 0, group=self.group, async_op=True) for tensor in tensors]:
            work.wait()

    def send(self, tensors, status=200, **fields):
        """Gives the reply's message."""
        reply, sent = self.post(DISTRIBUTED, **described(tensors), **fields), list(tensors.values())
        if sent and fields.get("load_format") == "flattened_bucket":
            sent = [torch.cat([tensor.flatten().view(torch.uint8) for tensor in sent])]
        self.broadcast(sent)
        return answer(reply.result(), status)

    def die(self):
        """Closes its sockets without a word."""
        if self.group is not None:
            dist.destroy_process_group(self.group)
            self.group = None
