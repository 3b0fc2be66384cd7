"""Seeded conversations, each written in one of the layouts that data sets use."""

import json
import random
from dataclasses import dataclass, field

ODD_ENDINGS = ["", ".", ' "é" 🦙', "\nsecond line", " {{ x }}", " a\\b", " user", " 42"]


@dataclass
class Turn:
    role: str
    words: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments)
    is_learned: bool = False


def conversation(seed):
    """The turns, and the row that holds them."""
    rng = random.Random(seed)
    numbers = iter(range(1000))

    def words():
        return f"w{next(numbers)}x" + rng.choice(ODD_ENDINGS)

    def answer(**parts):
        reasoning = words() if rng.random() < 0.3 else ""
        return Turn("assistant", reasoning=reasoning, is_learned=rng.random() < 0.8, **parts)

    names = ["find_it", "count_it"] if rng.random() < 0.5 else []
    turns = [Turn("system", words())] if rng.random() < 0.4 else []
    for _ in range(rng.randint(1, 3)):
        turns.append(Turn("user", words()))
        if names and rng.random() < 0.6:
            count = 1 + (rng.random() < 0.15)
            calls = [
                (rng.choice(names), {"n": rng.randint(0, 9), "s": words()}) for _ in range(count)
            ]
            turns.append(answer(words=words() if rng.random() < 0.15 else "", calls=calls))
            turns += [Turn("tool", f"w{next(numbers)}x") for _ in calls]
        turns.append(answer(words=words()))
    turns[-1].is_learned = True
    schemas = [{"name": name, "description": "Does it", "parameters": {}} for name in names]
    tools = [{"type": "function", "function": schema} for schema in schemas]
    layout = rng.choice([_openai, _sharegpt, _parts])
    messages = [layout(turn, rng) for turn in turns]
    return turns, messages, json.dumps(tools) if rng.random() < 0.5 else tools


def _mark(turn, rng):
    if turn.role != "assistant" or (turn.is_learned and rng.random() < 0.5):
        return {}
    key = rng.choice(["weight", "train", "loss"])
    return {key: int(turn.is_learned) if key == "weight" else turn.is_learned}


def _openai(turn, rng):
    encode = rng.choice([json.dumps, dict])
    calls = [
        {"id": "call00001", "function": {"name": name, "arguments": encode(arguments)}}
        for name, arguments in turn.calls
    ]
    role = rng.choice(["tool", "function"]) if turn.role == "tool" else turn.role
    thought = {rng.choice(["reasoning_content", "thinking", "reasoning"]): turn.reasoning or None}
    message = {"role": role, "content": turn.words or None, "tool_calls": calls or None}
    return message | thought | _mark(turn, rng)


def _sharegpt(turn, rng):
    if turn.calls and turn.words:  # The layout has no place for both.
        return _openai(turn, rng)
    roles = {"user": "human", "assistant": "gpt", "tool": "observation", "system": "system"}
    calls = [{"name": name, "arguments": arguments} for name, arguments in turn.calls]
    text = json.dumps(calls if len(calls) > 1 else calls[0]) if calls else turn.words
    thought = f"<think>{turn.reasoning}</think>" if turn.reasoning else ""
    role = "function_call" if calls else roles[turn.role]
    return {"from": role, "value": thought + text} | _mark(turn, rng)


def _parts(turn, rng):
    if turn.role == "tool":
        return {"role": "user", "content": [{"type": "tool_result", "content": turn.words}]}
    parts = [{"type": "thinking", "thinking": turn.reasoning}] if turn.reasoning else []
    parts += [{"type": "text", "text": text} for text in (turn.words[:2], turn.words[2:]) if text]
    parts += [{"type": "tool_use", "name": name, "input": given} for name, given in turn.calls]
    return {"role": turn.role, "content": parts} | _mark(turn, rng)
