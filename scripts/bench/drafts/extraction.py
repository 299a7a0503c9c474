"""An ordinary job: six fields from each of a shop's customer messages, which are made up."""

import json
import random

from bench.engine.job import Job
from bench.engine.models import Model

MAX_TOKENS = 512  # a text ends with its JSON, long before
INSTRUCTION = (
    "Extract these fields from the customer's message, as JSON: customer (the full name), city, "
    "order_id, product, quantity, and request (refund, replacement or repair)."
)
_TEXT = {"type": "string", "maxLength": 40}
_FIELDS = {
    **dict.fromkeys(["customer", "city", "order_id", "product"], _TEXT),
    "quantity": {"type": "integer", "minimum": 1, "maximum": 99},
    "request": {"enum": ["refund", "replacement", "repair"]},
}
SCHEMA = json.dumps({"type": "object", "properties": _FIELDS, "required": [*_FIELDS]})

_WORDS = {
    "first": "Amara Bruno Chen Dalia Emil Farah Goran Hana Ivan Julia Kofi Lena Mateo Nadia Oscar "
    "Priya Quentin Rosa Samir Tessa Umar Vera Wendy Yusuf Zoe Aiko Declan Ingrid Marek Noor",
    "last": "Okafor Lindqvist Moreau Tanaka Novak Haddad Fischer Rossi Kowalski Mensah Alvarez "
    "Petrov Nguyen Brennan Sharma Yilmaz Costa Dubois Larsen Whitfield Park Abara Keller Singh",
    "city": "Leeds Porto Denver Lyon Osaka Graz Tampere Cork Calgary Ghent Turin Perth Austin "
    "Bergen Krakow Seville Durban Pune Utrecht Malmo Halifax Basel Tucson Bristol Dresden Split",
    "kind": "cordless folding ceramic steel compact wireless bamboo heated portable glass oak red",
    "thing": "kettle lamp chair speaker blender keyboard heater toaster backpack router fan scale "
    "drill monitor stool clock mixer tripod",
}
_OPENINGS = [
    "Hello, this is {first} {last} from {city}.",
    "My name is {first} {last} and I live in {city}.",
    "{first} {last} here, writing from our office in {city}.",
    "Good morning! I'm {first} {last}, one of your customers in {city}.",
    "You should have me on file as {first} {last}, with an address in {city}.",
]
_ORDERS = [
    "On {day} I ordered the {kind} {thing}, {count} in all, under order {order}.",
    "Order {order} was for {count} of your {kind} {thing}, and came on {day}.",
    "I bought {count} x {kind} {thing} last {day} (ref. {order}).",
    "The {kind} {thing} turned up on {day}: the slip says {order}, quantity {count}.",
]
_FAULTS = [
    "The box was crushed and something rattles inside.",
    "It was fine for two days, but now there is a crack along one side.",
    "Several screws are missing, and the finish is scratched.",
    "It looks nothing like the photo on your site.",
    "There is a strong smell of burnt plastic whenever we use it.",
    "A part came loose within the first hour.",
]
_ASIDES = [
    "I phoned twice and nobody picked up.",
    "This was meant to be a birthday present.",
    "We have shopped with you for years without any trouble.",
    "I still have the receipt and the packaging.",
    "I am away until the end of next week.",
]
_WISHES = [
    "Please give me my money back.",
    "I would like a full refund.",
    "Could you send a new one instead?",
    "A replacement would be fine.",
    "Can somebody fix it under the warranty?",
    "I'd rather have it repaired than return it.",
]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]


def message(rng: random.Random) -> str:
    values = {name: rng.choice(words.split()) for name, words in _WORDS.items()}
    values |= {"day": rng.choice(_DAYS), "count": str(rng.randint(1, 12))}
    values["order"] = f"{rng.choice('ABKMRT')}-{rng.randrange(10_000, 100_000)}"
    sentences = [rng.choice(each) for each in (_ORDERS, _FAULTS, _WISHES)]
    sentences.insert(rng.choice([0, 0, 3]), rng.choice(_OPENINGS))
    for aside in rng.sample(_ASIDES, rng.randrange(3)):
        sentences.insert(rng.randrange(1, len(sentences) + 1), aside)
    return " ".join(sentences).format(**values)


def rows(model: Model, count: int, seed: int) -> list[Job]:
    rng = random.Random(seed)
    prompts = [model.ask(f"{INSTRUCTION}\n\n{message(rng)}") for _ in range(count)]
    return [Job([each], MAX_TOKENS, seed, greedy=True, json_schema=SCHEMA) for each in prompts]
