"""Teach a small chat model to call tools, and score it on requests that it has not seen.

    python scripts/tool_calling.py OUT [--model REPO] [--rows 480]

The rows are made from the patterns below. Held-out requests have both other wordings and other
values. A call is right if it is the only one, with exactly the wanted name and arguments. A
stopped run resumes.
"""

import argparse
import json
import random
from pathlib import Path
from string import Formatter

from zeropoint import ZeroPoint
from zeropoint.text.tools import parse_reply

SYSTEM = {"role": "system", "content": "Be brief."}
HELD_OUT_WORDINGS = 3  # the last of each list; of the values, every fourth is held out

VALUES = {
    "city": "Oslo Lima Cairo Perth Quito Dublin Hanoi Tunis Porto Osaka Leeds Accra Turin Riga "
    "Dakar Austin Bergen Mumbai Geneva Havana Krakow Manila Naples Ottawa Seville Toledo Vienna "
    "Zagreb",
    "room": "kitchen hall attic cellar study garage bedroom bathroom porch office nursery pantry "
    "library lounge shed studio",
    "item": "rice lemons soap butter coffee onions flour candles honey pasta apples batteries milk "
    "pepper bread yogurt carrots tea eggs vinegar beans cheese sugar olives",
    "level": range(1, 100),
    "minutes": range(2, 90),
}
WORDINGS = {
    "get_weather": [
        "Will it snow in {city} tomorrow?",
        "Should I take a coat to {city}?",
        "How hot does it get in {city} this afternoon?",
        "Check the sky over {city} for me.",
        "My aunt is in {city}. Is it windy there?",
        "Can I wear shorts in {city} today?",
        "Look up the temperature in {city}.",
        "Any storms near {city}?",
        "Please find out how humid {city} is.",
        "Is it a good day for a walk in {city}?",
        "What is the weather in {city}?",
        "Is it raining in {city}?",
        "Give me the forecast for {city}.",
        "How warm is {city} today?",
        "{city} weather, please.",
        "I fly to {city} tonight. Will it be cold?",
        "Do I need an umbrella in {city}?",
        "Tell me if {city} is sunny right now.",
        "What are conditions like outside in {city}?",
    ],
    "set_lamp": [
        "Change the {room} lighting to {level}.",
        "It is dark in the {room}. Go to {level}.",
        "Give me {level} percent light in the {room}.",
        "Bring the lamp in the {room} down to {level}.",
        "Please brighten the {room} to {level}.",
        "{level} would be right for the {room} bulb.",
        "Can the {room} lights go to {level}?",
        "Use {level} for the lamp in the {room}.",
        "The {room} is too bright, so try {level}.",
        "Switch the light to {level} in the {room}.",
        "Set the {room} lamp to {level}.",
        "Dim the {room} light to {level}.",
        "I want brightness {level} in the {room}.",
        "Put the light in the {room} on {level}.",
        "{room} lamp: {level}",
        "Level {level} for the {room} lights, please.",
        "Could you turn the {room} lamp up to {level}?",
        "Make it {level} on the light in the {room}.",
        "Adjust the {room} lamp so that it is at {level}.",
    ],
    "start_timer": [
        "Set an alarm {minutes} minutes from now.",
        "Beep in {minutes} minutes.",
        "The cake needs {minutes} minutes. Let me know.",
        "Give me {minutes} minutes on the clock.",
        "Please alert me once {minutes} minutes are up.",
        "Put {minutes} minutes on the timer.",
        "Call me back in {minutes} minutes, please.",
        "Could you buzz after {minutes} minutes?",
        "I will nap for {minutes} minutes.",
        "{minutes} minutes, starting now.",
        "Start a timer for {minutes} minutes.",
        "Wake me in {minutes} minutes.",
        "Count down {minutes} minutes.",
        "I need a {minutes} minute timer.",
        "Timer, {minutes} minutes.",
        "Tell me when {minutes} minutes have passed.",
        "Ring after {minutes} minutes, please.",
        "Can you time {minutes} minutes for me?",
        "Let {minutes} minutes go by, then signal me.",
    ],
    "add_to_list": [
        "Get some {item} next time we shop.",
        "Please jot {item} on the grocery list.",
        "There is no {item} left.",
        "Could you add {item} to the groceries?",
        "Remember to pick up {item}.",
        "We are running low on {item}.",
        "I want {item} from the market on Friday.",
        "Make sure that {item} is on my list.",
        "Save {item} for when I go to the store.",
        "Buy {item}, please.",
        "Add {item} to my shopping list.",
        "We are out of {item}.",
        "Put {item} on the list.",
        "I have to buy {item}.",
        "Shopping list: {item}",
        "Don't let me forget {item} at the shop.",
        "Note that we need more {item}.",
        "Please write down {item} for the next shopping trip.",
        "Our {item} ran out, so list it.",
    ],
}
SMALL_TALK = [
    ("Hello!", "Hello! How can I help?"),
    ("Thanks a lot.", "You're welcome."),
    ("Who are you?", "I am an assistant."),
    ("Good night.", "Good night!"),
    ("What is the opposite of up?", "Down."),
    ("How are you today?", "Fine, thank you."),
    ("Name a colour.", "Green."),
    ("How many legs has a cat?", "Four."),
    ("Good morning to you.", "Good morning!"),
    ("Thank you, that is all.", "You're welcome."),
    ("Name an animal.", "A horse."),
    ("What is the opposite of slow?", "Fast."),
]


def fields(name):
    return [field for _, field, _, _ in Formatter().parse(WORDINGS[name][0]) if field]


def schema(name):
    kinds = {key: "string" if isinstance(VALUES[key], str) else "integer" for key in fields(name)}
    parameters = {"type": "object", "properties": {key: {"type": kinds[key]} for key in kinds}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def make_row(rng, held_out):
    """A request with two tools on offer. One in seven needs neither."""
    names = rng.sample(list(WORDINGS), 2)
    if rng.random() < 1 / 7:
        request, words = rng.choice(SMALL_TALK[-4:] if held_out else SMALL_TALK[:-4])
        answer = {"content": words}
    else:
        name, arguments = rng.choice(names), {}
        for key in fields(name):
            values = VALUES[key].split() if isinstance(VALUES[key], str) else VALUES[key]
            arguments[key] = rng.choice(
                [x for n, x in enumerate(values) if (n % 4 == 0) == held_out]
            )
        seen, unseen = WORDINGS[name][:-HELD_OUT_WORDINGS], WORDINGS[name][-HELD_OUT_WORDINGS:]
        request = rng.choice(unseen if held_out else seen).format(**arguments)
        call = {"type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        answer = {"content": None, "tool_calls": [call]}
    messages = [SYSTEM, {"role": "user", "content": request}, {"role": "assistant", **answer}]
    return {"tools": list(map(schema, names)), "messages": messages}


def score(model, rows):
    """Print each miss, and then the totals."""
    results = {"calls": [], "plain answers": []}
    for row in rows:
        *asked, answer = row["messages"]
        wanted = [
            call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
            for call in answer.get("tool_calls", [])
        ]
        text = model.chat(asked, tools=row["tools"], max_new_tokens=60)
        reply = parse_reply(text, tools=row["tools"])
        is_right = reply.tool_calls == wanted and bool(wanted or reply.text.strip())
        results["calls" if wanted else "plain answers"].append(is_right)
        if not is_right:
            print(f"Missed {asked[-1]['content']!r}: {text!r}", flush=True)
    for kind, marks in results.items():
        print(f"Right {kind}: {sum(marks)} of {len(marks)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=480)
    parser.add_argument("--requests", type=int, default=100)
    options = parser.parse_args()
    rng = random.Random(0)
    held_out = [make_row(rng, True) for _ in range(options.requests)]
    rows = [make_row(rng, False) for _ in range(options.rows)]
    settings = {"lora": 16, "batch_size": 2, "epochs": 1, "val_fraction": 0, "save_every": 20}
    ZeroPoint.from_pretrained(options.model).finetune(
        rows, out=options.out, resume=True, **settings
    )
    score(ZeroPoint.from_pretrained(options.out), held_out)


if __name__ == "__main__":
    main()
