"""Write the tiny checkpoints of each format that has none. None is ever written again.

python -m tests.frozen.record

The expected results come from models that were never loaded, and runs that were never stopped.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

from tests.frozen import uses
from tests.models.bert import samples
from tests.tiny import PREFERENCES, change_json, tiny_model, write_rows
from zeropoint import DDPM, Bert, Model, Sequential, ZeroPoint, nn, optim
from zeropoint.hub.layout import LATEST_FORMAT

LLAMA = {"hidden_size": 8, "intermediate_size": 12, "head_dim": 8, "num_attention_heads": 2}
LLAMA |= {"num_key_value_heads": 1, "vocab_size": 72}
BUDGETS = {"num_slots": 6, "slot_budgets": [[2], [10]]}
# For each folder: the model's type, its config, and the dtype that it is stored in.
DECODERS = {
    "llama": ("llama", LLAMA, "float32"),
    "qwen2": ("qwen2", LLAMA | {"tie_word_embeddings": True}, "bfloat16"),
    "qwen3": ("qwen3", LLAMA, "float16"),
    "gpt2": ("gpt2", {"vocab_size": 72, "n_embd": 8, "n_positions": 64}, "float32"),
    "slots": ("zeropoint", LLAMA, "float32"),
    "window": ("zeropoint", LLAMA | {"mixer": "window"}, "float32"),
    "budgets": ("zeropoint", LLAMA | BUDGETS, "float32"),
}
RUN = {"steps": 6, "save_every": 3, "batch_size": 2, "lr": 0.01, "val_fraction": 0.2, "seed": 3}


def decoder(name):
    model_type, config, dtype = DECODERS[name]
    model = tiny_model(model_type, **config)
    model.generation_config = {"max_new_tokens": 4}
    rng = np.random.default_rng(0)
    for parameter in model.parameters():  # Every weight is to matter, and to fit its dtype.
        values = parameter.data + rng.normal(0, 0.1, parameter.shape)
        parameter.data = values.astype(dtype).astype(np.float32)
    model.save_pretrained(name, dtype=dtype, max_shard_size=3000 if name == "qwen3" else "1GB")
    return uses.of_decoder(model)


def quantized():
    """Rows and widths that don't fill a panel or a block are stored with padding."""
    expected, sizes = {}, LLAMA | {"hidden_size": 32, "intermediate_size": 40}
    for name, model_type, config in [("int4", "llama", sizes), ("int8", *DECODERS["gpt2"][:2])]:
        with tempfile.TemporaryDirectory() as wide:
            tiny_model(model_type, **config).save_pretrained(wide)
            model = ZeroPoint.from_pretrained(wide, dtype=name)
        model.generation_config = {"max_new_tokens": 4}
        model.save_pretrained(name, dtype=name)
        expected[name] = uses.of_weights(model)
    return expected


def adapter():
    model = ZeroPoint.from_pretrained("llama")
    model.add_adapter(2, targets=["q_proj", "down_proj"])
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05)
    uses.stepped(model, optimizer)
    model.save_pretrained("adapter", optimizer=optimizer)
    return uses.stepped(model, optimizer)


def bert():
    tokenizer = samples.load("plain").tokenizer
    config = {
        "model_type": "bert",
        "vocab_size": tokenizer.vocab_size,
        "hidden_size": 8,
        "intermediate_size": 12,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 32,
        "initializer_range": 0.3,
        "hidden_dropout_prob": 0,
        "attention_probs_dropout_prob": 0,
    }
    model = Bert.from_config(config, tokenizer=tokenizer)
    model.finetune("topics.jsonl", label_column="topic", steps=2)
    model.save_pretrained("bert")
    return uses.of_bert(model)


def run(folder, model, data, measure, **settings):
    history = model.finetune(data, out=folder, **RUN, **settings)
    stop_after(folder, 3)
    return uses.of_run(measure, model, history)


def stop_after(folder, step):
    """Leave what a kill during the step after the next would have left."""
    for path in [*Path(folder).iterdir(), *Path(folder, "checkpoints").iterdir()]:
        if path.name == "history.jsonl":
            path.write_text("".join(path.read_text().splitlines(True)[: step + 1]))
        elif path.is_file():
            path.unlink()
        elif path.name not in ("checkpoints", f"step-{step}"):
            shutil.rmtree(path)


def graph_run():
    """A graph with every layer that has weights, and an Updater with every part."""
    image, words = nn.Input((6, 6, 1), "image"), nn.Input((5,), "words", "int64")
    seen = nn.MaxPool2D()(nn.Conv2D(4, 3, activation="tanh")(image))
    seen = nn.GroupNormalization(2)(nn.BatchNormalization()(seen))
    seen = nn.Add()([seen, nn.InstanceNormalization()(seen)])
    read = nn.PositionEmbedding(5)(nn.Embedding(10, 4, nn.initializers.normal(1.0))(words))
    read = nn.FeedForward(6)(nn.LayerNormalization()(nn.MultiHeadAttention(2, 2)(read)))
    both = nn.Concatenate()([nn.Flatten()(seen), nn.GRU(3)(read)])
    model = Model([image, words], nn.Dense(3, "softmax")(nn.ScaleOffset()(both)))
    updater = optim.Updater(
        optim.SGD(momentum=0.9),
        schedule=optim.WarmupCosine(0.1, 6, warmup=1),
        regularizer=optim.L2(1e-3),
        averager=optim.ModelAverager(window=2),
        clip_norm=1.0,
    )
    model.compile("sparse_categorical_crossentropy", updater, ["accuracy"])
    results = uses.fit_graph(model, "graph-run")
    stop_after("graph-run", 4)
    return results


def ddpm():
    model = DDPM((6, 6, 1), widths=(4,))
    model.fit(uses.IMAGES, 3, verbose=False)
    model.save_pretrained("ddpm", with_optimizer=True)
    return uses.sampled_and_fitted(model)


def optimizer(name):
    model = Sequential([nn.Dense(3)])
    model.compile("sparse_categorical_crossentropy", optim.from_config({"name": name, "lr": 0.1}))
    uses.fitted_on_points(model)
    model.save(f"optimizers/{name}")
    return uses.fitted_on_points(model)


def format1():
    pairs, topics = write_rows(Path("pairs.jsonl")), write_rows(Path("topics.jsonl"), samples.ROWS)
    expected = {name: decoder(name) for name in DECODERS if name != "budgets"}
    expected |= {"adapter": adapter(), "bert": bert()}
    slots, llama = map(ZeroPoint.from_pretrained, ("slots", "llama"))
    encoder, labelled = Bert.from_pretrained("bert"), {"lora": 2, "label_column": "topic"}
    expected |= {
        "slots-run": run("slots-run", slots, pairs, uses.of_decoder),
        "lora-run": run("lora-run", llama, pairs, uses.of_decoder, lora=2),
        "bert-lora-run": run("bert-lora-run", encoder, topics, uses.of_bert, **labelled),
        "graph-run": graph_run(),
        "ddpm": ddpm(),
        **{f"optimizers/{name}": optimizer(name) for name in uses.OPTIMIZERS},
    }
    for path in Path().rglob("adapter_config.json"):  # A base is named by its full path.
        base = json.loads(path.read_text())["base_model_name_or_path"]
        change_json(path, base_model_name_or_path=Path(base).name)
    return expected


def format2():
    """It differs for a model with `slot_budgets`, and for quantized weights."""
    return {"budgets": decoder("budgets"), **quantized()}


def preferences(folder):
    """Half a run of DPO, with the reference log-probabilities that it needs to go on."""
    folder.mkdir()
    rows, model = write_rows(folder / "rows.jsonl", PREFERENCES), tiny_model(**LLAMA)
    history = model.finetune(rows, out=folder / "run", steps=4, save_every=2, lr=0.01, beta=0.2)
    (folder / "run/checkpoints/step-2").rename(folder / "step-2")
    shutil.rmtree(folder / "run")
    (folder / "losses.json").write_text(json.dumps([row["loss"] for row in history]) + "\n")


def caches(folder):
    folder.mkdir()
    for name, (source, dtype) in uses.CACHES.items():
        model = ZeroPoint.from_pretrained(folder.parent / source)
        model.prefill(uses.DOCUMENT, model.new_cache(dtype=dtype)).save(folder / name)


def write(folder):
    folder.mkdir()
    os.chdir(folder)
    expected = {"format1": format1, "format2": format2}[folder.name]()
    lines = [
        f' "{name}": {json.dumps(results, default=lambda x: x.astype(float).round(6).tolist())}'
        for name, results in expected.items()
    ]
    Path("expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    os.environ.update(ZEROPOINT_BACKEND="numpy", ZEROPOINT_THREADS="1")
    for number in range(1, LATEST_FORMAT + 1):
        if not (folder := Path(__file__).with_name(f"format{number}")).exists():
            write(folder)
    for sample in preferences, caches:
        if not (folder := Path(__file__).with_name(sample.__name__)).exists():
            sample(folder)
