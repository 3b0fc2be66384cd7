"""Many clients use `zeropoint serve` for minutes, and some of them misbehave. For Linux.

python scripts/soak_server.py [--minutes 10] [--clients 32]

It starts a server of its own on loopback, with a tiny random model, two adapters and an encoder.
Each finished reply is checked against what only that request could have got. It fails if one is
wrong, if a client waits a minute, if a place is not freed, or if memory grows by 5% after warm-up.
"""

import argparse
import itertools
import json
import random
import string
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, closing
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from benchmarks.servers import ZEROPOINT, Server, events, started
from benchmarks.workloads import small_llama

from zeropoint import Bert, ZeroPoint, train_tokenizer

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
NAMES = ("base", "first", "second")
ENCODER = Path(__file__).resolve().parents[1] / "tests/models/bert/references/plain"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}bot: "
BAD = [
    (CHAT, b'{"model": ', 400),
    (CHAT, {"model": "absent", "messages": []}, 404),
    (TEXT, {"model": "base", "prompt": "a", "suffix": "b"}, 400),
    (TEXT, {"model": "base", "prompt": "q7" * 5000}, 400),
    (TEXT, {"model": "base", "prompt": "a", "json_schema": {"not": {}}}, 400),
    ("/v1/other", {}, 404),
]


class Clients:
    """The things that a client does, and the answers that the models gave alone, in Python."""

    def __init__(self) -> None:
        rng = random.Random(0)
        tokenizer = train_tokenizer([words(rng, 5000)], "bpe", 512)
        tokenizer.chat_template = TEMPLATE
        config = small_llama(32, 512) | {"num_hidden_layers": 2, "initializer_range": 0.2}
        ZeroPoint.from_config(config, tokenizer=tokenizer).save_pretrained("base")
        self.cases = []
        for seed, name in enumerate(NAMES):
            model = ZeroPoint.from_pretrained("base")
            if seed:
                model.add_adapter(2, seed=seed)
                for parameter in model.parameters():
                    parameter.data += 0.05 * seed * parameter.requires_grad
                model.save_pretrained(name)
            for _ in range(100):
                messages = [{"role": "user", "content": words(rng, rng.randint(1, 60))}]
                reply = model.complete(messages, max_new_tokens=rng.randint(4, 32), logprobs=2)
                margins = [np.ptp(list(top.values())) for top in reply.top_logprobs]
                if min(margins) > 1e-3:  # Rounding could tip a near-tie either way.
                    body = {"model": name, "messages": messages, "max_tokens": len(margins)}
                    self.cases.append((body, reply.text))
        self.texts = [" ".join(rng.choices(["the", "cat", "sat", "a"], k=5)) for _ in range(50)]
        self.vectors = Bert.from_pretrained(ENCODER).embed(self.texts)

    def whole(self, server: Server, rng: random.Random) -> None:
        body, expected = rng.choice(self.cases)
        with server.ask(CHAT, body) as response:
            assert json.load(response)["choices"][0]["message"]["content"] == expected

    def streamed(self, server: Server, rng: random.Random) -> None:
        body, expected = rng.choice(self.cases)
        with server.ask(CHAT, body | {"stream": True}) as response:
            chunks = list(events(response))
        assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == expected
        assert len({chunk["id"] for chunk in chunks}) == 1

    def constrained(self, server: Server, rng: random.Random) -> None:
        """A new schema and a new prompt each time, so that a cache of either would show."""
        mark = words(rng, 2)
        keys = {"mark": {"const": mark}, "is_so": {"type": "boolean"}}
        body = {"model": rng.choice(NAMES), "prompt": words(rng, 9), "n": 2, "max_tokens": 99}
        body["json_schema"] = {"type": "object", "properties": keys, "required": list(keys)}
        with server.ask(TEXT, body) as response:
            choices = json.load(response)["choices"]
        assert [json.loads(choice["text"])["mark"] for choice in choices] == [mark, mark]

    def embedding(self, server: Server, rng: random.Random) -> None:
        index = rng.randrange(len(self.texts))
        with server.ask("/v1/embeddings", {"model": str(ENCODER), "input": self.texts[index]}) as r:
            assert np.allclose(json.load(r)["data"][0]["embedding"], self.vectors[index], atol=1e-4)

    def left_midway(self, server: Server, rng: random.Random) -> None:
        body = {"model": rng.choice(NAMES), "prompt": words(rng, 9), "stream": True}
        with server.ask(TEXT, body | {"max_tokens": 2000 - 99, "min_new_tokens": 999}) as response:
            first = list(itertools.islice(events(response), 3))
        # A random model may repeat half a character, and so give no text until its end.
        assert len(first) == 3 or "\ufffd" in first[-1]["choices"][0]["text"], (body, first)

    def left_at_once(self, server: Server, rng: random.Random) -> None:
        """After the whole body, or after half of it."""
        body = json.dumps(rng.choice(self.cases)[0]).encode()
        with closing(server.connect()) as connection:
            sent = body[: len(body) // rng.choice([1, 2])]
            connection.request("POST", CHAT, sent, {"Content-Length": str(len(body))})

    def bad(self, server: Server, rng: random.Random) -> None:
        path, body, status = rng.choice(BAD) if rng.random() > 0.02 else (CHAT, b" " * 2**22, 413)
        with server.ask(path, body) as response:
            assert response.status == status and json.load(response)["error"]["message"]


def words(rng: random.Random, count: int) -> str:
    letters = partial(rng.choices, string.ascii_lowercase)
    return " ".join("".join(letters(k=rng.randint(1, 6))) for _ in range(count))


def fill_word_caches(server: Server) -> None:
    """The tokenizers library keeps 10,000 words for each model and thread: 38 MB in all here.

    The clients would take many minutes to fill them, which would look like a leak.
    """

    def ask(number: int) -> None:
        body = {"model": NAMES[number % len(NAMES)], "prompt": words(random.Random(number), 3000)}
        with server.ask(TEXT, body) as response:
            assert response.status == 400  # It is too long, which takes tokenizing to know.

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(300)))


def soak(server: Server, clients: Clients, arguments: argparse.Namespace) -> list[str]:
    """Print what happened, and return what went wrong."""
    acts = [clients.whole, clients.streamed] * 2 + [clients.constrained, clients.embedding]
    acts += [clients.left_midway, clients.left_at_once, clients.bad]
    # Time is counted in ticks, so that a pause of the whole machine is neither soak nor hang.
    tick, seconds, faults, done = 0, round(60 * arguments.minutes), [], []
    asked_at: dict[int, int] = {}

    def client(number: int) -> None:
        rng = random.Random(number)
        while tick < seconds:
            act, asked_at[number] = rng.choice(acts), tick
            try:
                act(server, rng)
                done.append(act.__name__)
            except Exception as error:
                faults.append(f"{act.__name__}: {error!r:.600}")
            del asked_at[number]
            time.sleep(rng.uniform(0, 2 * arguments.pause))

    threads = [
        threading.Thread(None, client, args=[n], daemon=True) for n in range(arguments.clients)
    ]
    for thread in threads:
        thread.start()
    sizes, longest = [], 0
    while any(thread.is_alive() for thread in threads) and longest < 60:
        time.sleep(1)
        tick += 1
        sizes.append(server.resident_bytes() / 1e6)
        longest = max([longest, *(tick - at for at in list(asked_at.values()))])
    time.sleep(1)
    with server.ask("/health") as response:
        left = json.load(response)["queue"]
    tenths = [float(median(part)) for part in np.array_split(sizes, 10)]
    print(f"{len(done):,} requests: {dict(Counter(done))}")
    print(f"Faults: {len(faults)}. Longest wait: {longest} s. Places held: {left}.")
    print("Resident MB in each tenth:", *(f"{size:.1f}" for size in tenths))
    faults += ["A client hung."] * (longest >= 60) + ["A place was not freed."] * (left > 0)
    return faults + ["Memory grew."] * (tenths[-1] > 1.05 * tenths[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--pause", type=float, default=0.2, help="mean seconds between requests")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        clients = Clients()
        with started([*ZEROPOINT, *NAMES, ENCODER]) as server:
            fill_word_caches(server)
            faults = soak(server, clients, arguments)
    faults += [f"SIGTERM gave {server.process.returncode}."] * bool(server.process.returncode)
    sys.exit("\n".join(faults[:20]) or None)


if __name__ == "__main__":
    main()
