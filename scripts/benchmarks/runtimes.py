"""CTranslate2 in int8 and ONNX Runtime GenAI in int4 as contenders.

Each runs a model that its own converter made. That takes minutes, so the result is kept.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub import constants, snapshot_download

from benchmarks import workloads
from benchmarks.harness import Contender, rate
from zeropoint.base.threads import thread_count

Measure = Callable[[], float]
Generate = Callable[[list[int], int], Iterator[int]]  # from a prompt and a count to new tokens

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Its builds otherwise report their use to Microsoft.

CACHE = Path(constants.HF_HOME).with_name("zeropoint-benchmark")
# The arguments of Python that convert the folder {source} into {target}.
CONVERTERS = {
    "ctranslate2": "-m ctranslate2.converters.transformers --model {source} --output_dir {target} "
    "--quantization int8 --low_cpu_mem_usage",
    # Accuracy level 4, its fastest, rounds activations to int8.
    "onnx": "-m onnxruntime_genai.models.builder -i {source} -o {target} -c {target}-cache -p int4 "
    "-e cpu --extra_options accuracy_level=4 hf_token=false",
}
NAMES = {"ctranslate2": "CTranslate2 int8", "onnx": "ONNX Runtime GenAI int4"}


def contenders(task: str, repo: str = workloads.MODEL, **arguments: int) -> dict[str, Contender]:
    """Both, for the task "decode", or for "prefill" with a `length`."""
    return {
        name: Contender(
            f"runtimes.{runtime}_{task}", {"path": converted(runtime, repo), **arguments}
        )
        for runtime, name in NAMES.items()
    }


def converted(runtime: str, repo: str) -> str:
    if not (folder := CACHE / f"{repo.rpartition('/')[2]}-{runtime}").exists():
        source = snapshot_download(repo, allow_patterns=["*.json", "model*.safetensors"])
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            target = Path(scratch, "model")
            words = [x.format(source=source, target=target) for x in CONVERTERS[runtime].split()]
            subprocess.run([sys.executable, *words], check=True, stdout=sys.stderr)
            target.rename(folder)
    return str(folder)


def _decoding(path: str, generate: Generate) -> Measure:
    """New tokens a second after the first."""

    def measure() -> float:
        tokens = generate(workloads.PROMPT_IDS, workloads.NEW_TOKENS)
        ids, times = zip(*((token, time.perf_counter()) for token in tokens), strict=True)
        if len(ids) != workloads.NEW_TOKENS or workloads.ANSWER_ID not in ids[:20]:
            raise RuntimeError(f"{path} was converted wrongly: it answers with {ids}.")
        return (len(ids) - 1) / (times[-1] - times[0])

    return measure


def _ctranslate2(path: str) -> Generate:
    import ctranslate2

    generator = ctranslate2.Generator(path, compute_type="int8", intra_threads=thread_count())
    vocabulary = json.loads(Path(path, "vocabulary.json").read_bytes())

    def generate(prompt: list[int], count: int) -> Iterator[int]:
        tokens = [vocabulary[token] for token in prompt]
        steps = generator.generate_tokens(tokens, max_length=count, min_length=count)
        return (step.token_id for step in steps)

    return generate


def _onnx(path: str) -> Generate:
    import onnxruntime_genai as genai

    config, options = genai.Config(path), {"intra_op_num_threads": thread_count()}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    model = genai.Model(config)

    def generate(prompt: list[int], count: int) -> Iterator[int]:
        settings, length = genai.GeneratorParams(model), len(prompt) + count
        settings.set_search_options(do_sample=False, max_length=length, min_length=length)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return generate


def _prefilling(generate: Generate, length: int) -> Measure:
    prompt = workloads.random_ids(1, length)[0].tolist()
    return rate(lambda: list(generate(prompt, 1)), length)


def ctranslate2_decode(path: str) -> Measure:
    return _decoding(path, _ctranslate2(path))


def ctranslate2_prefill(path: str, length: int) -> Measure:
    return _prefilling(_ctranslate2(path), length)


def onnx_decode(path: str) -> Measure:
    return _decoding(path, _onnx(path))


def onnx_prefill(path: str, length: int) -> Measure:
    return _prefilling(_onnx(path), length)
