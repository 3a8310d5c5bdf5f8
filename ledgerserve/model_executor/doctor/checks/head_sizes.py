"""Attention with other head sizes and with FP8 KV. FlashInfer builds anew for each, which takes minutes at first."""

from collections.abc import Iterator

from ledgerserve.model_executor.doctor.checks.long_batches import WIDE, crowded_attention
from ledgerserve.model_executor.doctor.context import DoctorContext, Finding


def check(doctor: DoctorContext) -> Iterator[Finding]:
    for setup in doctor.cuda_setups:
        for size, kv_dtype in (64, "auto"), (256, "auto"), (128, "fp8_e4m3"):
            finding = crowded_attention(doctor, setup.but(kv_cache_dtype=kv_dtype), WIDE | {"head_dim": size})
            yield finding._replace(subject=f"{finding.subject}, heads of {size}, KV as {kv_dtype}")
