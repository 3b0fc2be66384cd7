"""Write each tiny checkpoint and cache that is missing. None is ever written again.

python -m tests.frozen.record

The expected results come from models that were never loaded, and runs that were never stopped.
Those of format 1 must come from the first release's code.
"""

import json
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from tests.frozen import uses
from tests.models.bert import samples
from tests.tiny import PAIRS, PREFERENCES, change_json, tiny_model, write_rows
from zeropoint import DDPM, Bert, Model, Sequential, ZeroPoint, nn, optim

LLAMA = {"hidden_size": 8, "intermediate_size": 12, "head_dim": 8, "num_attention_heads": 2}
LLAMA |= {"num_key_value_heads": 1, "vocab_size": 72}
BUDGETS = {"num_slots": 6, "slot_budgets": [[2], [10]]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
GEMMA4 = {"global_head_dim": 16, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 72}
QWEN35 = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
OWN_SIZES = {"gemma4_text": GEMMA4, "qwen3_5_text": QWEN35}
# For each folder: the model's type, its config, and the dtype that it is stored in.
DECODERS = {
    "llama": ("llama", LLAMA, "float32"),
    "qwen2": ("qwen2", LLAMA | {"tie_word_embeddings": True}, "bfloat16"),
    "qwen3": ("qwen3", LLAMA, "float16"),
    "gpt2": ("gpt2", {"vocab_size": 72, "n_embd": 8, "n_positions": 64}, "float32"),
    "slots": ("zeropoint", LLAMA, "float32"),
    "window": ("zeropoint", LLAMA | {"mixer": "window"}, "float32"),
    "budgets": ("zeropoint", LLAMA | BUDGETS, "float32"),
    "yarn": ("llama", LLAMA | {"rope_scaling": YARN}, "bfloat16"),
    **{name: (name, LLAMA | OWN_SIZES.get(name, {}), "bfloat16") for name in uses.LATER_DECODERS},
}
HEADS = {"distilbert": "labels", "mpnet": "tags", "roberta": "words", "xlm-roberta": "labels"}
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


def quantized(name):
    """Rows and widths that don't fill a panel or a block are stored with padding."""
    sizes = LLAMA | {"hidden_size": 32, "intermediate_size": 40}
    model_type, config = {"int4": ("llama", sizes), "int8": DECODERS["gpt2"][:2]}[name]
    with tempfile.TemporaryDirectory() as wide:
        tiny_model(model_type, **config).save_pretrained(wide)
        model = ZeroPoint.from_pretrained(wide, dtype=name)
    model.generation_config = {"max_new_tokens": 4}
    model.save_pretrained(name, dtype=name)
    return uses.of_weights(model)


def quantized_adapter(name, base):
    model = ZeroPoint.from_pretrained(base)
    model.finetune(PAIRS, steps=1, lora=2, lr=0.05)
    model.save_pretrained(name)
    return uses.of_weights(model)


def gguf_adapter():
    """It names its base as one on a repo's GGUF file does, with a folder in place of the repo."""
    from tests.gguf.samples import exportable
    from zeropoint.api.export import export

    Path("gguf").mkdir()
    export(exportable(num_hidden_layers=1), Path("gguf/q4.gguf"), "Q4_0")
    results = quantized_adapter("gguf-adapter", "gguf/q4.gguf")
    change_json(Path("gguf-adapter/adapter_config.json"), base_model_name_or_path="gguf")
    change_json(Path("gguf-adapter/adapter_base.json"), gguf_file="q4.gguf", zeropoint_format=2)
    return results


def adapter():
    model = ZeroPoint.from_pretrained("llama")
    model.add_adapter(2, targets=["q_proj", "down_proj"])
    optimizer = optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05)
    uses.stepped(model, optimizer)
    model.save_pretrained("adapter", optimizer=optimizer)
    return uses.stepped(model, optimizer)


def new_bert():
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
    return Bert.from_config(config, tokenizer=tokenizer)


def bert():
    model = new_bert()
    model.finetune(write_rows(Path("topics.jsonl"), samples.ROWS), label_column="topic", steps=2)
    model.save_pretrained("bert")
    return uses.of_bert(model)


def encoder(name, model=None):
    model = model or samples.load(f"{name}/{HEADS.get(name, 'plain')}")
    model.save_pretrained(name)
    return uses.of_encoder(model)


def run(folder, rows, **settings):
    kind, base, data, measure = uses.RUNS[folder]
    model = kind.from_pretrained(base)
    history = model.finetune(write_rows(Path(data), rows), out=folder, **RUN, **settings)
    stop_after(folder, 3)
    return uses.of_run(measure, model, history)


def dpo_run():
    """It goes on without its base, by the reference log-probabilities that it holds."""
    model = tiny_model(**LLAMA)
    model.generation_config = {"max_new_tokens": 4}
    rows = write_rows(Path("preferences.jsonl"), PREFERENCES)
    history = model.finetune(rows, out="dpo-run", **RUN, beta=0.2)
    stop_after("dpo-run", 3)
    return uses.of_run(uses.of_decoder, model, history)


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


def keras_run():
    """A graph with the layers and metrics of format 2, stopped inside an epoch."""
    image, text = nn.Input((6, 6, 1), "image"), nn.Input((1,), "text", "string")
    seen = nn.Conv2DTranspose(2, 2, kernel_regularizer="l2")(nn.Rescaling(2, -1)(image))
    steps = nn.Conv1D(3, 2, padding="causal")(nn.Reshape((7, 14))(seen))
    steps = nn.GlobalMaxPooling1D()(nn.AveragePooling1D()(nn.MaxPooling1D()(steps)))
    (words := nn.TextVectorization(output_sequence_length=3)).adapt(uses.TEXTS)
    read = nn.Embedding(words.vocabulary_size(), 4, mask_zero=True)(words(text))
    parts = [steps, nn.GlobalAveragePooling2D()(seen), nn.Bidirectional(nn.LSTM(2))(read)]
    model = Model([image, text], nn.Dense(1, "sigmoid")(nn.Concatenate()(parts)))
    model.compile("binary_crossentropy", optim.SGD(lr=0.1), ["precision", nn.metrics.AUC(9)])
    results = uses.fit_weighted(model, "keras-run")
    stop_after("keras-run", 4)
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


ROLES = ["system", "user", "assistant", "user", "assistant"]
CHATS = [
    {"messages": [{"role": role, "content": text} for role, text in zip(ROLES, turns, strict=True)]}
    for turns in (("Be brief", *pair.values(), "More", "No") for pair in PAIRS)
]
SENTENCES = [{"text": f"{row['text']} " * 3} for row in samples.ROWS]
PAIR_COLUMNS = {"text_column": "sentence1", "pair_column": "sentence2", "label_column": "label"}
SMALL = {"lora": 1, "optimizer": "sgd"}


def each(make, *names):
    return {name: partial(make, name) for name in names}


# For each folder, what makes each of its samples. A base comes before what is made from it.
SAMPLES = {
    "format1": {
        **each(decoder, "llama", "qwen2", "qwen3", "gpt2", "slots", "window"),
        "adapter": adapter,
        "bert": bert,
        "slots-run": lambda: run("slots-run", PAIRS),
        "lora-run": lambda: run("lora-run", PAIRS, lora=2),
        "bert-lora-run": lambda: run("bert-lora-run", samples.ROWS, lora=2, label_column="topic"),
        "graph-run": graph_run,
        "ddpm": ddpm,
        **{f"optimizers/{name}": partial(optimizer, name) for name in uses.OPTIMIZERS},
    },
    "format1-runs": {  # on the other kinds of rows
        **each(decoder, "llama"),
        "chat-run": lambda: run("chat-run", CHATS, **SMALL),
        "text-run": lambda: run("text-run", SENTENCES, **SMALL, seq_len=16, accumulate=2),
        "encoder": lambda: encoder("encoder", new_bert()),
        "masked-words-run": lambda: run("masked-words-run", SENTENCES, optimizer="sgd"),
    },
    "format2": {
        **each(decoder, "budgets", "yarn", *uses.LATER_DECODERS),
        **each(quantized, "int4", "int8"),
        "int4-adapter": lambda: quantized_adapter("int4-adapter", "int4"),
        "gguf-adapter": gguf_adapter,
        **each(encoder, *uses.LATER_ENCODERS),
        "tagger": lambda: encoder("tagger", samples.load("tagger")),
        "dense": lambda: encoder("dense", samples.load("sentences")),
        "contrastive-run": lambda: run("contrastive-run", samples.PAIRS, **SMALL),
        "pair-run": lambda: run("pair-run", samples.LABELLED_PAIRS, **SMALL, **PAIR_COLUMNS),
        "dpo-run": dpo_run,
        "keras-run": keras_run,
    },
}


def write(folder):
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    stored = json.loads(file.read_text()) if (file := Path("expected.json")).exists() else {}
    if not (new := {k: make() for k, make in SAMPLES[folder.name].items() if k not in stored}):
        return
    for path in Path().rglob("adapter_config.json"):  # A base is named by its full path.
        if (base := Path(json.loads(path.read_text())["base_model_name_or_path"])).is_absolute():
            change_json(path, base_model_name_or_path=base.name)
    lines = [
        f' "{name}": {json.dumps(results, default=lambda x: x.astype(float).round(6).tolist())}'
        for name, results in (stored | new).items()
    ]
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_caches(folder):
    for name, (source, dtype) in uses.CACHES.items():
        if not (folder / name).exists():
            model = ZeroPoint.from_pretrained(folder.parent / source)
            model.prefill(uses.DOCUMENT, model.new_cache(dtype=dtype)).save(folder / name)


if __name__ == "__main__":
    os.environ.update(ZEROPOINT_BACKEND="numpy", ZEROPOINT_THREADS="1")
    for name in SAMPLES:
        write(Path(__file__).with_name(name))
    write_caches(Path(__file__).with_name("caches"))
