"""The server's speed and fairness, and its memory over many mixed requests.

python -m benchmarks.server speed smol.pte
python -m benchmarks.server soak smol.pte --requests 1000
"""

import argparse
import json
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

import nibblelm

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
TOPICS = ("rivers", "bread", "chess", "volcanoes", "bees", "glass", "sleep", "maps")
FAULTS = (
    {"messages": []},
    {"messages": [{"role": "king", "content": "Hi"}]},
    {"messages": [{"role": "user", "content": "long " * 10_000}]},
    {"temperature": -1},
    {"n": "two"},
    {"logit_bias": {"9999999": 1}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}},
    {"audio": {"voice": "alloy"}},
)


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[str]
    port: int

    def send(
        self, path: str, body: Any = None, headers: dict[str, str] | None = None, method: str = ""
    ) -> HTTPConnection:
        """Send a request, and leave its answer unread."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def call(self, *request: Any, **named: Any) -> tuple[int, bytes]:
        with closing(self.send(*request, **named)) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def stall(self, data: bytes) -> socket.socket:
        """A client that sends so much, reads nothing, and stays connected."""
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.settimeout(30)
        client.connect(("127.0.0.1", self.port))
        with suppress(ConnectionError):
            client.sendall(data)
        return client

    def context(self) -> int:
        return json.loads(self.call("/v1/models")[1])["data"][0]["max_model_len"]

    def health(self) -> dict[str, Any]:
        return json.loads(self.call("/health")[1])

    def wait_for_sequences(self, count: int) -> None:
        for _ in range(1000):
            health = self.health()
            if health["sequences"] == count and (count or not health["requests"]):
                return
            time.sleep(0.01)
        raise TimeoutError(f"The server should hold {count} sequences, and says {health}.")


@contextmanager
def serving(*arguments: object) -> Iterator[Server]:
    """`nibblelm server` on a free port. It must log no error, and stop cleanly."""
    flags = ["--port=0", "--log-level=error", *map(str, arguments)]
    command = [sys.executable, "-m", "nibblelm", "server", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            banner = process.stderr.readline()
            if not (address := re.search(r"http://127\.0\.0\.1:(\d+)", banner)):
                raise RuntimeError(f"The server did not start: {banner}")
            yield Server(process, int(address[1]))
            process.terminate()
            log = process.communicate(timeout=120)[1]
            if log or process.returncode:
                raise RuntimeError(f"The server ended with status {process.returncode}: {log}")
        finally:
            process.kill()


def question(topic: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"Tell me all about {topic}."}]


def head(length: int) -> bytes:
    return f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def long_prompt(server: Server, tokens: int, seed: int = 0) -> dict[str, Any]:
    """Ids that any vocabulary has, leaving a little of the context free."""
    ids = random.Random(seed).choices(range(10, 250), k=min(tokens, server.context() * 125 // 128))
    return {"prompt": ids, "max_tokens": 1}


def beside_a_long_prompt(server: Server) -> str:
    """Short streams come one after another, at random moments, for as long as it is being read."""
    long, draw = long_prompt(server, 8000), random.Random(0)
    first_tokens, gaps = [], []
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(timed, lambda: server.call(TEXT, long)[0])
        while not first_tokens or wait([reading], timeout=draw.uniform(0.1, 0.5)).not_done:
            short = {"messages": question(draw.choice(TOPICS)), "max_tokens": 4, "stream": True}
            began = time.perf_counter()
            with closing(server.send(CHAT, short | {"ignore_eos": True})) as sent:
                times = [time.perf_counter() for line in sent.getresponse() if line.strip()]
            first_tokens.append(times[0] - began)
            gaps += [later - earlier for earlier, later in pairwise(times)]
    seconds, status = reading.result()
    if status != 200:
        sys.exit(f"The long prompt got status {status}.")
    return (
        f"{len(first_tokens)} short requests beside a prompt of {len(long['prompt']):,} tokens, "
        f"which took {seconds:.1f} s: first token in {statistics.median(first_tokens):.2f} s, "
        f"at worst {max(first_tokens):.2f} s; at worst {max(gaps):.2f} s between tokens"
    )


def speed(args: argparse.Namespace) -> None:
    """Rounds alternate between the ways, and all find what they may of their prompts cached."""
    model = nibblelm.load(args.target, threads=args.threads, speculate=False)
    sampling = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True}

    def in_python(topic: str) -> str:
        return "".join(model.stream(question(topic), max_new_tokens=args.tokens, **sampling))

    def over_http(topic: str) -> str:
        body = {"messages": question(topic), "max_tokens": args.tokens, "stream": True, **sampling}
        *events, _done, _ = server.call(CHAT, body)[1].split(b"\n\n")
        deltas = (json.loads(it.removeprefix(b"data: "))["choices"][0]["delta"] for it in events)
        return "".join(delta.get("content", "") for delta in deltas)

    def together() -> list[str]:
        streams = [pool.submit(over_http, topic) for topic in TOPICS]
        while wait(streams, timeout=0.25).not_done:
            waits.append(timed(server.health)[0])
        return [stream.result() for stream in streams]

    waits: list[float] = []
    rounds = []
    plain = (args.target, "--threads", args.threads, "--no-speculate")
    with serving(*plain) as server, ThreadPoolExecutor(8) as pool:
        expected = [in_python(topic) for topic in TOPICS]
        together()
        for _ in range(args.rounds):
            python, _ = timed(lambda: in_python(TOPICS[0]))
            one, text = timed(lambda: over_http(TOPICS[0]))
            eight, texts = timed(together)
            if [text, *texts] != [expected[0], *expected]:
                sys.exit("A stream's text differs from its solo run in Python.")
            rounds.append([args.tokens / seconds for seconds in (python, one, eight / len(TOPICS))])
        fairness = beside_a_long_prompt(server)

    print(f"Python API     {statistics.median(speeds[0] for speeds in rounds):6.1f} tokens/s")
    for way, (name, peer) in enumerate([("one stream", "Python"), ("eight streams", "one")], 1):
        ratios = [speeds[way] / speeds[way - 1] for speeds in rounds]
        print(
            f"{name:14} {statistics.median(speeds[way] for speeds in rounds):6.1f} tokens/s, "
            f"{statistics.median(ratios):.2f} times {peer} ({min(ratios):.2f} to {max(ratios):.2f})"
        )
    median, worst = statistics.median(waits or [0]), max(waits, default=0)
    print(f"/health beside eight streams: {median * 1e3:.0f} ms, at worst {worst * 1e3:.0f} ms")
    print(fairness)


def timed(work: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def mixed_request(server: Server, number: int) -> str:
    """Of every ten requests, one is malformed and one abandoned. Returns what came of it."""
    draw = random.Random(number)
    text = " ".join(draw.choices(TOPICS, k=draw.randint(1, 12)))
    body = {"messages": question(text), "max_tokens": draw.randint(1, 12), "stream": number % 3 > 0}
    if number % 10 == 0:
        spoilt = draw.choice([json.dumps(body).encode()[:-5], *(body | it for it in FAULTS)])
        return f"malformed: {server.call(CHAT, spoilt)[0]}"
    if number % 10 == 1:
        with closing(server.send(CHAT, body | {"max_tokens": 1500, "ignore_eos": True})) as sent:
            if body["stream"] and draw.random() < 0.5:
                sent.getresponse().readline()
        return "abandoned"
    schema = {"json_schema": {"schema": {"enum": [number, text]}}, "type": "json_schema"}
    extras = [{}, {"n": 2}, {"stop": "e"}, {"presence_penalty": 1}, {"response_format": schema}]
    body |= draw.choice(extras)
    if draw.random() < 0.3:
        del body["messages"]
        status, answer = server.call(TEXT, body | {"prompt": text, "logprobs": 2})
    else:
        status, answer = server.call(CHAT, body)
    return "sound: an error" if b'{"error":' in answer else f"sound: {status}"


def fate_of(client: socket.socket, seconds: float = 40) -> str:
    """Drips bytes, which fails once the server has hung up."""
    with client:
        for _ in range(int(seconds * 10)):
            try:
                client.send(b"a")
            except ConnectionError:
                return "dropped"
            time.sleep(0.1)
    return "kept"


def costly_schema(server: Server, seed: int) -> object:
    schema = {"type": "string", "pattern": f"^(ab){{{99_999 - seed}}}$"}
    shape = {"type": "json_schema", "json_schema": {"schema": schema}}
    return server.call(TEXT, {"prompt": "a", "n": 128, "max_tokens": 1, "response_format": shape})[
        0
    ]


def large_logprobs(server: Server, seed: int) -> object:
    """One request past the bound, and one within it."""
    body = {"messages": question(TOPICS[seed]), "n": 128, "logprobs": True, "top_logprobs": 20}
    return " then ".join(str(server.call(CHAT, body | {"max_tokens": it})[0]) for it in (None, 4))


def oversized_prompt(server: Server, seed: int) -> object:
    body = {"prompt": "\N{PARROT}" * min(99 * server.context(), 900_000)}
    data = json.dumps(body, ensure_ascii=False).encode()
    for _ in range(30):
        if (status := server.call(TEXT, data)[0]) != 429:  # the unfinished uploads have the room
            break
        time.sleep(1)
    return status


def long_prefill(server: Server, seed: int) -> object:
    return server.call(TEXT, long_prompt(server, 4000, seed))[0]


def stalled_sender(server: Server, seed: int) -> object:
    return fate_of(server.stall(head(10_000)[: 30 if seed % 2 else None]))


def stalled_reader(server: Server, seed: int) -> object:
    body = {"messages": question(TOPICS[seed]), "n": 16, "max_tokens": 64, "ignore_eos": True}
    data = json.dumps(body | {"logprobs": True, "top_logprobs": 20, "stream": True}).encode()
    return fate_of(server.stall(head(len(data)) + data))


def unfinished_uploads(server: Server, seed: int) -> object:
    data = head(3_100_000) + b" " * 3_000_000
    with ExitStack() as stack:
        clients = [stack.enter_context(server.stall(data)) for _ in range(40)]
        return " and ".join(sorted(set(map(fate_of, clients))))


DEMANDING_CLIENTS = (
    *(costly_schema, large_logprobs, oversized_prompt, long_prefill),
    *(stalled_sender, stalled_reader, unfinished_uploads),
)


def soak(
    server: Server, requests: int, demanding: Iterable[Callable[[Server, int], object]] = ()
) -> tuple[Counter[str], list[float]]:
    """What came of the requests, and the server's resident megabytes after each quarter of them.

    Each of the demanding clients calls once beside each quarter.
    """
    outcomes: Counter[str] = Counter()
    memory = []
    with ThreadPoolExecutor(8) as pool, ThreadPoolExecutor(len(DEMANDING_CLIENTS)) as others:
        for quarter in range(4):
            calls = {it.__name__: others.submit(it, server, quarter) for it in demanding}
            numbers = range(quarter * requests // 4, (quarter + 1) * requests // 4)
            outcomes.update(pool.map(lambda number: mixed_request(server, number), numbers))
            outcomes.update(f"{name}: {call.result()}" for name, call in calls.items())
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
    return outcomes, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["speed", "soak"])
    parser.add_argument("target", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128, help="of each reply, for speed")
    parser.add_argument("--rounds", type=int, default=5, help="for speed")
    parser.add_argument("--requests", type=int, default=2000, help="for soak")
    args = parser.parse_args()
    if args.what == "speed":
        speed(args)
        return
    with serving(args.target, "--threads", args.threads) as server:
        seconds, (outcomes, memory) = timed(lambda: soak(server, args.requests, DEMANDING_CLIENTS))
    print(*(f"{count:6,} {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    print("resident MB after each quarter:", *(f"{size:.1f}" for size in memory))
    print(f"{seconds:.0f} s in all")


if __name__ == "__main__":
    main()
