"""`zeropoint serve` beside llama-server, on the same GGUF files, with concurrent clients.

python scripts/benchmark_server.py SmolLM2-135M-Q4_0.gguf [MORE.gguf...]

llama-server must be on the PATH, built for this CPU. Both servers are given all cores and take
turns. Each client streams one chat after another, and no two chats in a run are the same.
"""

import argparse
import itertools
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harness import Result
from benchmarks.servers import ZEROPOINT, Server, events, started

from zeropoint.base.threads import thread_count

TOPICS = ("tides", "bread", "chess", "glaciers", "bees", "printing", "bridges", "sleep", "coffee")
QUESTION = (
    "{number}. I am preparing a short talk on {topic} for a class of curious twelve-year-olds. "
    "Explain the three most important things that they should know, with an example of each."
)


def chat(server: Server, fields: dict, number: int) -> tuple[float, int]:
    """The seconds to the first text, and the number of tokens."""
    question = QUESTION.format(number=number, topic=TOPICS[number % len(TOPICS)])
    body = fields | {"messages": [{"role": "user", "content": question}]}
    begun, first, tokens = time.perf_counter(), 0.0, 0
    with server.ask("/v1/chat/completions", body) as response:
        for event in events(response):
            if not first and any(choice["delta"].get("content") for choice in event["choices"]):
                first = time.perf_counter() - begun
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    assert first and tokens == fields["max_tokens"], f"A reply had {tokens} tokens."
    return first, tokens


def compare(model: Path, arguments: argparse.Namespace) -> None:
    clients, length = arguments.clients, arguments.tokens
    common = {"model": str(model), "max_tokens": length, "temperature": 0, "stream": True}
    common["stream_options"] = {"include_usage": True}
    llama = ["llama-server", "-m", model, "-t", thread_count(), "-np", clients, "-c", 512 * clients]
    llama += ["--host", "127.0.0.1", "--offline"]
    contenders = {
        "ZeroPoint": ([*ZEROPOINT, model], {"min_new_tokens": length}),
        # Which of these is faster depends on the CPU and the model.
        "llama-server, flash attention on": ([*llama, "-fa", "on"], {"ignore_eos": True}),
        "llama-server, flash attention off": ([*llama, "-fa", "off"], {"ignore_eos": True}),
    }
    rates = {name: Result() for name in contenders}
    waits: dict[str, list[float]] = {name: [] for name in contenders}
    with ExitStack() as stack, ThreadPoolExecutor(clients) as pool:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        servers = {x: stack.enter_context(started(contenders[x][0], **quiet)) for x in contenders}
        numbers = itertools.count(100)
        for turn in range(arguments.repeats + 1):  # The first is short, and warms up.
            chats = list(itertools.islice(numbers, clients * (arguments.chats if turn else 1)))
            for name, server in servers.items():
                fields = common | contenders[name][1]
                if not turn:
                    fields |= {key: 8 for key in ("max_tokens", "min_new_tokens") if key in fields}
                begun = time.perf_counter()
                firsts, counts = zip(*pool.map(partial(chat, server, fields), chats), strict=True)
                if turn:
                    rates[name].values.append(sum(counts) / (time.perf_counter() - begun))
                    waits[name] += firsts
                time.sleep(0.1)  # Its threads spin for a moment after the work.
    for name, rate in rates.items():
        ratio = f"{rates['ZeroPoint'].median / rate.median:.2f}" * (name != "ZeroPoint")
        first = f"{median(waits[name]):.2f} ({max(waits[name]):.2f})"
        print(f"| {model.stem} | {name} | {rate} | {ratio} | {first} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--chats", type=int, default=1, help="for each client, in each turn")
    parser.add_argument("--tokens", type=int, default=128, help="in each reply")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print("| Model | Server | Tokens a second | Ours / theirs | Seconds to first token (most) |")
    print("| --- | --- | --- | --- | --- |")
    for model in arguments.models:
        compare(model, arguments)


if __name__ == "__main__":
    main()
