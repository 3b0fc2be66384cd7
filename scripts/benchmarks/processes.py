"""Measurements of whole processes and installs."""

import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE

from benchmarks import workloads
from benchmarks.harness import SCRIPTS, Contender
from zeropoint.base.threads import thread_count

_TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer, logging
logging.disable_progress_bar()
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
ids = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=1)
print(tokenizer.decode(ids[0, -1]), flush=True)
"""
_LLAMA_CPP = """
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_threads=int(sys.argv[3]), verbose=False)
print(model(sys.argv[2], max_tokens=1)["choices"][0]["text"], flush=True)
"""
# Runs the command after it, and prints that command's peak memory.
_WATCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def starting(program: str, model: str = workloads.MODEL) -> Contender:
    """One of three programs, from the start of its process to its first token."""
    arguments = {
        "zeropoint": ["-m", "zeropoint", "generate", model, workloads.PROMPT],
        "transformers": ["-c", _TRANSFORMERS, model, workloads.PROMPT],
        "llama.cpp": ["-c", _LLAMA_CPP, model, workloads.PROMPT, str(thread_count())],
    }
    return Contender("processes.first_byte", {"arguments": arguments[program]})


def first_byte(arguments: list[str], typed: str = "") -> Callable[[], float]:
    """Seconds from starting Python with these `arguments` to the first byte that it prints."""

    def measure() -> float:
        started, pipes = time.perf_counter(), {"stdin": PIPE, "stdout": PIPE, "stderr": DEVNULL}
        with subprocess.Popen([sys.executable, *arguments], **pipes) as process:
            process.stdin.write(typed.encode())
            process.stdin.close()
            assert process.stdout.read(1), f"{arguments} printed nothing"
            seconds = time.perf_counter() - started
            process.kill()
        return seconds

    return measure


def peak_of(command: Sequence[str | Path], typed: str = "") -> int:
    """Its peak memory in bytes. A small process starts it, as on Linux a child inherits a peak."""
    watcher = [sys.executable, "-c", _WATCHER, *command]
    peak = int(subprocess.run(watcher, input=typed.encode(), stdout=PIPE, check=True).stdout)
    return peak * (1024 if sys.platform == "linux" else 1)


def core_install_bytes() -> int:
    """What `pip install .` adds to a new virtual environment, without bytecode."""
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)

        def size() -> int:
            files = (p for p in Path(folder).rglob("*") if p.is_file() and p.suffix != ".pyc")
            return sum(path.stat().st_size for path in files)

        empty = size()
        pip = [f"{folder}/bin/python", "-m", "pip", "install", "-q", "--no-compile"]
        subprocess.run([*pip, str(SCRIPTS.parent)], check=True)
        return size() - empty
