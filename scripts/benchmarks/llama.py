"""llama.cpp as a contender, through llama-cpp-python, which pip builds for this CPU."""

import ctypes
import time
from collections.abc import Callable
from typing import Any

import llama_cpp
import numpy as np

from benchmarks import workloads
from benchmarks.harness import Contender, rate
from benchmarks.runtimes import CACHE
from zeropoint import ZeroPoint
from zeropoint.api.export import export
from zeropoint.base.threads import thread_count
from zeropoint.hub.folders import staged_file

Measure = Callable[[], float]


def contenders(
    task: str, kinds: list[str], repo: str = workloads.MODEL, **arguments: int
) -> dict[str, Contender]:
    """Each kind of file, such as "Q4_0", with and without flash attention."""
    return {
        f"llama.cpp {kind}{', flash attention' * flash}": Contender(
            f"llama.{task}", {"path": converted(kind, repo), "flash": flash, **arguments}
        )
        for kind in kinds
        for flash in (False, True)
    }


def converted(kind: str, repo: str) -> str:
    """Our export in F16, or what llama.cpp's own quantizer makes of that. The file is kept."""
    path = CACHE / f"{repo.rpartition('/')[2]}-{kind}.gguf"
    if not path.exists() and kind == "F16":
        export(ZeroPoint.from_pretrained(repo), path, kind)
    elif not path.exists():
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        source = converted("F16", repo).encode()
        with staged_file(path) as target:
            if llama_cpp.llama_model_quantize(source, bytes(target), ctypes.byref(options)):
                raise RuntimeError(f"llama.cpp could not make {path}.")
    return str(path)


def _load(path: str, flash: bool) -> Any:
    threads = thread_count()
    return llama_cpp.Llama(
        path,
        n_ctx=1024,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash,
        verbose=False,
    )


def _greedy(model: Any, tokens: list[int]) -> int:
    model.eval(tokens)
    logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
    return int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())


def decode(path: str, flash: bool) -> Measure:
    """Its best case: evaluation and an argmax, with no sampler and no text."""
    model = _load(path, flash)

    def measure() -> float:
        model.reset()
        ids, started = [_greedy(model, workloads.PROMPT_IDS)], time.perf_counter()
        while len(ids) < workloads.NEW_TOKENS:
            ids.append(_greedy(model, ids[-1:]))
        if workloads.ANSWER_ID not in ids[:20]:
            raise RuntimeError(f"{path} was converted wrongly: it answers with {ids}.")
        return (workloads.NEW_TOKENS - 1) / (time.perf_counter() - started)

    return measure


def prefill(path: str, flash: bool, length: int) -> Measure:
    model, tokens = _load(path, flash), workloads.random_ids(1, length)[0].tolist()
    return rate(lambda: (model.reset(), _greedy(model, tokens)), length)
