"""Latent attention and its indexer against the reference's, and a short generation with them."""

from collections.abc import Iterator

from ledgerserve.model_executor.backends.trials.latent import OPERATIONS
from ledgerserve.model_executor.doctor.checks.generation import check_model
from ledgerserve.model_executor.doctor.context import VOCAB_SIZE, DoctorContext, Finding

# As config.json would describe them. The stored rows are as wide as DeepSeek's.
LATENT = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "q_lora_rank": 48,
    "max_position_embeddings": 1024,
}
INDEXED = LATENT | {"architectures": ["DeepseekV32ForCausalLM"], "index_n_heads": 4, "index_topk": 8}


def check(doctor: DoctorContext) -> Iterator[Finding]:
    for setup in doctor.setups:
        if setup.config.attention_backend == "flashinfer":  # It has no part in this.
            continue
        findings = [doctor.compare(setup, one, INDEXED)._replace(subject=name) for name, one in OPERATIONS.items()]
        for finding in (*findings, *check_model(doctor, setup, LATENT)):
            yield finding._replace(subject=f"{setup.name}: {finding.subject}")
