"""The resident memory of all the server's processes, after one short request."""

from benchmark.harness import MIB, http_server, launch_command, model_folder, run_script, script_parser


def main() -> None:
    args = script_parser("memory", __doc__).parse_args()
    weights_mib = sum(file.stat().st_size for file in model_folder(args.model).glob("*.safetensors")) / MIB
    with http_server(launch_command(args.model, 16, []), args.model) as server:
        server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 16})
        sizes_mib = [process.memory_info().rss / MIB for process in server.processes()]
    # Pages that the processes share are counted in each, so the sum errs on the high side.
    total_mib = sum(sizes_mib)
    print(f"Resident MiB by process, front end first: {', '.join(f'{size:.0f}' for size in sizes_mib)}")
    print(f"{total_mib:.0f} MiB in all: the checkpoint's {weights_mib:.0f} plus {total_mib - weights_mib:.0f}")


if __name__ == "__main__":
    run_script(main)
