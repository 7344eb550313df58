"""How much each method lowers a real model's failures on new inputs, and for how many calls.

    python -m benchmarks.real_model --model openai:granite [--methods repair gepa] [--faults "harmful clause"]

It makes about 5,500 live calls. `OPENAI_BASE_URL` can name a local server. Without `--model` it does nothing.
"""

import argparse
import json
import tempfile
from pathlib import Path

from langchain.chat_models import init_chat_model
from openai import DefaultHttpxClient

from benchmarks.real_model.methods import METHODS
from benchmarks.real_model.shop import FAULTS, SOUND, Order, attempt, build, is_right

NEW = [Order(number) for number in range(501, 549)]


def scored(graph):
    return [is_right(attempt(graph, order)) for order in NEW]


def baseline(model, texts, file):
    """Two tries of the faulty agent. The first sorts the orders into failing and passing, the second is its score."""
    if not file.exists():
        file.write_text(json.dumps([scored(build(model, texts)) for _ in range(2)]))
    return json.loads(file.read_text())


def cells(first, passed):
    groups = ([ok for was, ok in zip(first, passed, strict=True) if was == kind] for kind in (False, True))
    return " | ".join(f"{sum(group)} of {len(group)}" for group in (*groups, passed))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="openai:NAME, of any server that speaks OpenAI's protocol")
    parser.add_argument("--methods", nargs="*", default=list(METHODS), choices=METHODS)
    parser.add_argument("--faults", nargs="+", default=list(FAULTS), choices=FAULTS)
    parser.add_argument("--keep", type=Path, help="a folder for the baselines, so that methods can be run one by one")
    options, requests = parser.parse_args(), []
    if not options.model:
        return print("Skipped: name a model with --model.")
    folder = options.keep or Path(tempfile.mkdtemp())
    client = DefaultHttpxClient(event_hooks={"request": [requests.append]})
    model = init_chat_model(options.model, temperature=0.7, max_tokens=120, http_client=client)
    print("| Fault | Method | Calls to search | Calls to serve | Had failed | Had passed | All |")
    for fault in options.faults:
        first, second = baseline(model, texts := FAULTS[fault], folder / f"{fault}.json")
        print(f"| {fault} | None | | | {cells(first, second)} |", flush=True)
        for name in options.methods if texts != SOUND else ():
            requests.clear()
            graph, said = METHODS[name](model, texts)
            searching = len(requests)
            score = cells(first, scored(graph)) if graph else "Nothing shipped"
            print(f"| {fault} | {name} | {searching} | {len(requests) - searching} | {score} |\n{said}", flush=True)
    return None


if __name__ == "__main__":
    main()
