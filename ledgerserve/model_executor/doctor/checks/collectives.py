"""NCCL starts, and its collectives replay in a graph. One rank shows that much; a start with several tries the rest."""

from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from ledgerserve.config.topology import LOOPBACK
from ledgerserve.model_executor.distributed.network import prepare_libraries
from ledgerserve.model_executor.doctor.context import DoctorContext, Finding

if TYPE_CHECKING:
    from ledgerserve.model_executor.backends.cuda.device import Device


def check(doctor: DoctorContext) -> Iterator[Finding]:
    for setup in [setup for setup in doctor.cuda_setups if setup.config.device != "cpu"][:1]:
        from ledgerserve.model_executor.backends.cuda.device import open_device

        yield in_a_graph(open_device(setup.config.base_gpu_id), dist.ProcessGroupNCCL)


def in_a_graph(device: "Device", make_group: Any) -> Finding:
    from ledgerserve.model_executor.backends.cuda.graphs import Graph

    prepare_libraries(LOOPBACK)
    group = make_group(dist.HashStore(), 0, 1, timedelta(seconds=60))  # type: ignore[attr-defined]
    x = torch.zeros(4, 256, dtype=torch.bfloat16, device=device.torch)

    def run() -> Tensor:
        total, gathered, own = x + 1, torch.empty_like(x), torch.empty_like(x)
        group.allreduce([total]).wait()
        group._allgather_base(gathered, total).wait()
        group._reduce_scatter_base(own, gathered).wait()
        return own

    run()
    with device.capturing() as begin:
        (graph := Graph(begin)).capture(run)
    x.fill_(6)
    is_right = bool((graph.replay() == 7).all())
    del graph  # NCCL would wait for it to go.
    group.shutdown()
    return Finding("collectives in a graph", "right" if is_right else "wrong", is_right)
