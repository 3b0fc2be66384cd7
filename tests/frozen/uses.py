"""What a user does with each stored checkpoint, through the public surface only.

Each function runs in a copy of a format's folder, and gives results that can be compared.
"""

import numpy as np

from zeropoint import DDPM, Bert, Checkpoint, Model, ZeroPoint, load_optimizer

IDS = np.arange(40)[None] * 7 % 59 + 1  # long enough for slots to merge and a window to slide
TEXTS = ["fig a fig", "my cat", "sun"]
OPTIMIZERS = ["sgd", "adamw", "adagrad", "rmsprop", "adamax", "sm3", "ftrl", "muon"]
LATER_DECODERS = [
    "gemma3_text",
    "gemma4_text",
    "lfm2",
    "mistral",
    "phi3",
    "qwen3_5_text",
    "smollm3",
]
LATER_ENCODERS = ["distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta"]

IMAGES = (np.sin(np.arange(8 * 36)).reshape(8, 6, 6, 1) / 2 + 0.5).round(2)
X = {"image": IMAGES, "words": IDS.reshape(8, 5) % 10}
Y = np.arange(8) % 3
POINTS = IMAGES[:, 0, :3, 0]
DOCUMENT = "Say eagle, be. Say eagle, be. Say eagle."
# For each saved cache of that document: its model, and its dtype.
CACHES = {
    "kv.cache": ("format1/llama", "float32"),
    "window.cache": ("format1/window", "float32"),
    "slots.cache": ("format2/budgets", "float16"),
    "sliding.cache": ("format2/gemma4_text", "float32"),
    "convolution.cache": ("format2/lfm2", "float32"),
    "delta-rule.cache": ("format2/qwen3_5_text", "float32"),
}


def of_decoder(model):
    return {
        "logits": model(IDS).data[0, ::13, :6],
        "scores": model.score("Say eagle, be."),
        "reply": model.chat([{"role": "user", "content": "Hi"}]),
    }


def of_weights(model):
    """Integer products round their inputs, so it is the weights that must stay the same."""
    values = [np.asarray(parameter, np.float32) for parameter in model.parameters()]
    return {"sums": [x.ravel() @ np.cos(np.arange(x.size)) for x in values]}


def of_bert(model):
    chances = [[row[label] for label in model.labels] for row in model.classify(TEXTS)]
    return {"labels": model.labels, "chances": chances, "vectors": model.embed(TEXTS)[:, :6]}


def of_encoder(model):
    return {
        "outputs": model(IDS[:, :9] % 50).data.ravel()[:9],
        "vectors": model.embed(TEXTS)[:, :6],
    }


def of_run(measure, model, history):
    return measure(model) | {"losses": [row["loss"] for row in history]}


def of_graph(model):
    return {"outputs": model.predict(X), **model.history.history}


def stepped(model, optimizer):
    model.loss(IDS).backward()
    optimizer.step()
    optimizer.zero_grad()
    return of_decoder(model)


def fitted_on_points(model):
    model.fit(POINTS, Y, verbose=False)
    return {"outputs": model.predict(POINTS), **model.history.history}


def fit_graph(model, folder):
    saver = Checkpoint(folder, every=4)
    model.fit(X, Y, 2, 3, callbacks=[saver], seed=5, resume=True, verbose=False)
    return of_graph(model)


def fit_weighted(model, folder):
    x, savers = {"image": IMAGES, "text": np.array(TEXTS * 3)[:8]}, [Checkpoint(folder, every=4)]
    model.fit(x, Y % 2, 2, 3, callbacks=savers, resume=True, verbose=False, class_weight={1: 3})
    return {"outputs": model.predict(x), **model.history.history}


def sampled_and_fitted(model):
    before = model.sample(1, steps=3, seed=0)
    model.fit(IMAGES, verbose=False)
    return {"before": before, "after": model.sample(1, steps=3, seed=0), **model.history.history}


def decoder(folder):
    return of_decoder(ZeroPoint.from_pretrained(folder))


def adapter(folder):
    model = ZeroPoint.from_pretrained(folder)
    return stepped(model, load_optimizer(folder, model))


def quantized(folder):
    return of_weights(ZeroPoint.from_pretrained(folder))


def encoder(folder):
    return of_encoder(Bert.from_pretrained(folder))


# For each stopped run: the class and folder of the model that resumes it, its data, and a measure.
RUNS = {
    "slots-run": (ZeroPoint, "slots", "pairs.jsonl", of_decoder),
    "lora-run": (ZeroPoint, "llama", "pairs.jsonl", of_decoder),
    "chat-run": (ZeroPoint, "llama", "chats.jsonl", of_decoder),
    "text-run": (ZeroPoint, "llama", "sentences.jsonl", of_decoder),
    "dpo-run": (ZeroPoint, "dpo-run/checkpoints/step-3", "preferences.jsonl", of_decoder),
    "bert-lora-run": (Bert, "bert", "topics.jsonl", of_bert),
    "masked-words-run": (Bert, "encoder", "sentences.jsonl", of_encoder),
    "contrastive-run": (Bert, "modernbert", "anchors.jsonl", of_encoder),
    "pair-run": (Bert, "modernbert", "judged.jsonl", of_encoder),
}


def run(folder):
    kind, base, data, measure = RUNS[folder]
    model = kind.from_pretrained(base)
    return of_run(measure, model, model.finetune(data, out=folder, resume=True))


USES = {
    **dict.fromkeys(["llama", "qwen2", "qwen3", "gpt2", "slots", "window", "budgets"], decoder),
    **dict.fromkeys(["yarn", *LATER_DECODERS], decoder),
    "adapter": adapter,
    **dict.fromkeys(["int4", "int8", "int4-adapter", "gguf-adapter"], quantized),
    "bert": lambda folder: of_bert(Bert.from_pretrained(folder)),
    **dict.fromkeys(["encoder", "tagger", "dense", *LATER_ENCODERS], encoder),
    **dict.fromkeys(RUNS, run),
    "graph-run": lambda folder: fit_graph(Model.load(f"{folder}/checkpoints/step-4"), folder),
    "keras-run": lambda folder: fit_weighted(Model.load(f"{folder}/checkpoints/step-4"), folder),
    "ddpm": lambda folder: sampled_and_fitted(DDPM.from_pretrained(folder)),
    **{
        f"optimizers/{name}": lambda folder: fitted_on_points(Model.load(folder))
        for name in OPTIMIZERS
    },
}
