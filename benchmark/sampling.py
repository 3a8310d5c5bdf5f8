"""What temperature and top-p cost against greedy decoding, on the `batch` workload."""

from benchmark.harness import ledgerserve, median_and_range, run_script, script_parser
from benchmark.workloads import WORKLOADS

FIELDS = {"greedy": {"temperature": 0.0}, "sampled": {"temperature": 0.8, "top_p": 0.95}}


def main() -> None:
    args = script_parser("sampling", __doc__, rounds=7).parse_args()
    rates: dict[str, list[float]] = {name: [] for name in FIELDS}
    with ledgerserve(args.model) as server:
        for seed in range(1, args.rounds + 1):
            for name in sorted(FIELDS, reverse=seed % 2 == 0):
                server.call("/flush_cache", {})
                rates[name].append(server.rate(WORKLOADS["batch"], seed, **FIELDS[name]))
    for name, fields in FIELDS.items():
        print(f"{name} {fields}: {median_and_range(rates[name])} output tokens/s")
    # Round by round, because the machine drifts by more than the effect.
    costs = [100 * (1 - sampled / greedy) for greedy, sampled in zip(rates["greedy"], rates["sampled"], strict=True)]
    print(f"Sampling costs {median_and_range(costs, 1)} percent")


if __name__ == "__main__":
    run_script(main)
