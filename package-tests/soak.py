"""Sends many requests through a llama-server that runs on Guanaco, and fails if its memory keeps growing.

python package-tests/soak.py target/dist/bin/guanaco LLAMA_CPP/build/bin/llama-server
"""

import argparse
import contextlib
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import tiny_model

SLOTS, ROUNDS = 4, 10
# From the end of the second round on. It is 128 bytes for each of 8,000 requests.
ALLOWED_GROWTH_KIB = 1024


def post(port: int, path: str, body: dict[str, Any]) -> None:
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        reply = response.read()
    if response.status != 200:
        raise ConnectionError(f"{path} answers {response.status}: {reply!r}")


def request(port: int, number: int) -> None:
    """One of several kinds, with a prompt and a grammar that no other request has."""
    generator = random.Random(number)
    text = "".join(generator.choices("abcdefgh ", k=generator.randrange(1, 60)))
    common = {"n_predict": 4, "seed": number}
    kinds: list[tuple[str, dict[str, Any]]] = [
        ("/completion", {"prompt": "A start that is in the cache. " + text, "n_probs": 3}),
        ("/completion", {"prompt": text, "stream": True, "repeat_penalty": 1.2, "dry_multiplier": 0.8}),
        ("/completion", {"prompt": text, "grammar": f'root ::= [a-z]{{2}} "{number}"'}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}),
    ]
    path, body = generator.choice(kinds)
    post(port, path, common | body)


def resident_kib(pid: int) -> int:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def soak(server: subprocess.Popen[bytes], port: int, n_requests: int) -> None:
    while True:
        try:
            post(port, "/tokenize", {"content": ""})
            break
        except ConnectionError:
            if server.poll() is not None:
                sys.exit("the server did not start")
            time.sleep(0.1)
    sizes = []
    with ThreadPoolExecutor(SLOTS) as clients:
        for done in range(ROUNDS):
            numbers = range(n_requests * done // ROUNDS, n_requests * (done + 1) // ROUNDS)
            list(clients.map(partial(request, port), numbers))
            sizes.append(resident_kib(server.pid))
            print(f"{numbers.stop} requests: {sizes[-1]} KiB resident", flush=True)
    growth = sizes[-1] - sizes[1]
    if growth > ALLOWED_GROWTH_KIB:
        sys.exit(f"memory grew by {growth} KiB")
    print(f"memory is flat: {growth:+} KiB over the last {ROUNDS - 2} rounds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guanaco")
    parser.add_argument("llama_server")
    parser.add_argument("--requests", type=int, default=10_000)
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model.write(Path(folder, "tiny.gguf"))
        # The server's own prompt cache would grow to 8 GiB. At 1 MiB it is full within the first round.
        flags = f"--host 127.0.0.1 --port {port} --parallel {SLOTS} --threads 1 --cache-ram 1 --verbosity 1 --offline"
        command = [options.guanaco, "run", "--", options.llama_server, "--model", str(model), *flags.split()]
        with subprocess.Popen(command) as server:
            try:
                soak(server, port, options.requests)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
