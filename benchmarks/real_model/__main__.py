"""How much each method lowers a real model's failures on new inputs, and for how many calls.

    python -m benchmarks.real_model --model openai:granite [--methods repair gepa] [--faults "harmful clause"]

It makes about 2,000 live calls. `OPENAI_BASE_URL` can name a local server. Without `--model` it does nothing.
"""

import argparse

from langchain.chat_models import init_chat_model
from openai import DefaultHttpxClient

from benchmarks.real_model.methods import METHODS
from benchmarks.real_model.shop import FAULTS, Order, attempt, is_right

NEW = [Order(number) for number in range(501, 525)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="openai:NAME, of any server that speaks OpenAI's protocol")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--faults", nargs="+", default=list(FAULTS), choices=FAULTS)
    options, requests = parser.parse_args(), []
    if not options.model:
        return print("Skipped: name a model with --model.")
    client = DefaultHttpxClient(event_hooks={"request": [requests.append]})
    model = init_chat_model(options.model, temperature=0.7, max_tokens=120, http_client=client)
    for fault in options.faults:
        for name in options.methods:
            requests.clear()
            graph, said = METHODS[name](model, FAULTS[fault])
            searching = len(requests)
            passed = {order: is_right(attempt(graph, order)) for order in NEW}
            hard, easy = ([ok for order, ok in passed.items() if order.is_discounted == kind] for kind in (True, False))
            print(
                f"{fault}, {name}: {searching} calls to search. On new orders, {sum(hard)} of {len(hard)} "
                f"discounted and {sum(easy)} of {len(easy)} others pass, for {len(requests) - searching} calls.",
                said,
                sep="\n",
                flush=True,
            )
    return None


if __name__ == "__main__":
    main()
