"""Have TRL's DPOTrainer tokenize some rows and give its loss and gradients on a tiny model.

    python scripts/record_dpo_references.py tests/training/dpo

The default tests read this record, and so need no PyTorch. The `peers` tests record it anew.
"""

import json
import shutil
import string
import sys
import tempfile
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl
from safetensors.torch import save_file

from zeropoint import train_tokenizer

CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
STRINGS = [
    {"prompt": "the sky is", "chosen": " blue", "rejected": " a kind of green"},
    {"prompt": "two and two make", "chosen": " four as a rule", "rejected": " five"},
    {"prompt": "hi", "chosen": " there", "rejected": " thing"},
]


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]


# With no prompt, TRL finds it as the messages that both conversations begin with.
MESSAGES = [
    {side: chat(*["hello", "hi"] * n, row["prompt"], row[side]) for side in ("chosen", "rejected")}
    for n, row in enumerate(STRINGS)
]


def record(folder: Path) -> None:
    tokenizer = train_tokenizer([string.ascii_lowercase + " :"], "char")
    tokenizer.chat_template = TEMPLATE
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=tokenizer.vocab_size, eos_token_id=0, **CONFIG)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, spread in ("reference", 0.2), ("policy", 0.05):
        shaken(model, spread).save_pretrained(folder / name)
        tokenizer.save(folder / name)

    def load(name):
        return transformers.AutoModelForCausalLM.from_pretrained(folder / name)

    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    adapted = shaken(peft.get_peft_model(load("reference"), lora), 0.1)
    adapted.peft_config["default"].base_model_name_or_path = "reference"
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    (folder / "adapter/README.md").unlink()
    cases = {
        "strings": (load("policy"), STRINGS),
        "messages": (load("policy"), MESSAGES),
        "lora": (adapted, MESSAGES),
    }
    for case, (policy, rows) in cases.items():
        (folder / f"{case}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        results = one_batch(policy, load("reference"), rows, folder / "reference")
        save_file(results, folder / f"{case}.safetensors")


def one_batch(policy, reference, rows, tokenizer_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    with tempfile.TemporaryDirectory() as out:
        options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
        trainer = trl.DPOTrainer(
            policy,
            reference,
            trl.DPOConfig(out, beta=0.3, per_device_train_batch_size=len(rows), **options),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
        )
        [batch] = trainer.get_train_dataloader()
        loss = trainer.compute_loss(trainer.model.train(), batch)
    loss.backward()
    results = {"loss": loss.detach()}
    for name in "accuracies", "margins":
        results[name] = torch.tensor(trainer._metrics["train"][f"rewards/{name}"][0])
    for name, parameter in trainer.model.named_parameters():
        if parameter.grad is not None:
            key = name.removeprefix("base_model.model.").removesuffix(".default.weight")
            results[key] = parameter.grad
    return results


@torch.no_grad()
def shaken(model, spread):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += spread * torch.randn_like(parameter)
    return model


if __name__ == "__main__":
    shutil.rmtree(target := Path(sys.argv[1]), ignore_errors=True)
    record(target)
