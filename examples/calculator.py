"""Collect a calculator agent's own failures, repair them, and compare that with retrying.

    python examples/calculator.py openai:gpt-4o-mini
    python examples/calculator.py openai:smol --base-url http://127.0.0.1:8080/v1 --concurrency 1

It makes live model calls: up to twice --budget for each failure. Stop it when you like; it goes on from its folder.
"""

import argparse
import ast
import json
import operator
import random
import re
from pathlib import Path

from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain.chat_models import init_chat_model
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.errors import GraphRecursionError

from langgraph_multiverse import Multiverse, MultiverseSaver, ReplayPolicy

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
PROBLEMS = [
    ("A shop has {a} boxes of {b} pens. How many pens is that?", operator.mul),
    ("A bus has {a} people on it and {b} more get on. How many are on it now?", operator.add),
    ("A jar had {a} sweets and {b} were eaten. How many are left?", operator.sub),
    ("A ticket costs {b} dollars. What do {a} tickets cost?", operator.mul),
    ("Mia read {a} pages on Monday and {b} on Tuesday. How many pages did she read?", operator.add),
    ("A rope is {a} metres long and {b} metres are cut off. How long is it now?", operator.sub),
]
WORKED = [("What is 12 times 3?", "12 * 3", "36"), ("I have 9 eggs and buy 4. How many now?", "9 + 4", "13")]
RETRIES_FOR_A_RATE = 5


@tool
def calculator(expression: str) -> str:
    """Do arithmetic."""
    try:
        return f"{evaluate(ast.parse(expression.strip(), mode='eval').body):.10g}"
    except (SyntaxError, ValueError, ArithmeticError):
        return "error"


def evaluate(node):
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right))
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return node.value
    raise ValueError("not arithmetic")


@wrap_model_call
def worked_examples(request, handler):
    """Small models call a tool reliably only after seeing it done."""
    shown = []
    for number, (question, expression, result) in enumerate(WORKED):
        call = {"name": "calculator", "args": {"expression": expression}, "id": f"worked{number}"}
        shown += [HumanMessage(question), AIMessage("", tool_calls=[call])]
        shown += [ToolMessage(result, tool_call_id=call["id"]), AIMessage(f"It is {result}.")]
    return handler(request.override(messages=[*shown, *request.messages]))


def build(model, saver):
    prompt = "Use the calculator."
    agent = create_agent(model, [calculator], system_prompt=prompt, middleware=[worked_examples], checkpointer=saver)
    # The calculator has no side effect, so replays may run it.
    return Multiverse(agent.with_config(recursion_limit=8), policy=ReplayPolicy(live_tools=["calculator"]))


def problem(number):
    rng = random.Random(number)
    (text, solve), a, b = PROBLEMS[number % len(PROBLEMS)], rng.randint(21, 60), rng.randint(6, 19)
    return text.format(a=a, b=b), solve(a, b)


def is_right(outputs, reference_outputs):
    numbers = re.findall(r"-?\d+(?:\.\d+)?", outputs["messages"][-1].text.replace(",", ""))
    return bool(numbers) and float(numbers[-1]) == reference_outputs


def attempt(mv, thread_id, number):
    """One ordinary run, unless the database has it already. Whether it passed, and its model calls."""
    question, answer = problem(number)
    config = {"configurable": {"thread_id": thread_id}}
    if mv.saver.get_tuple(config) and mv.run(thread_id).status == "stopped":
        mv.saver.delete_thread(thread_id)
    if not mv.saver.get_tuple(config):
        try:
            mv.graph.invoke({"messages": question}, config)
        except GraphRecursionError:
            pass
        except BaseException:
            # An outage or a Ctrl-C is no failure of the agent's.
            mv.saver.delete_thread(thread_id)
            raise
    run = mv.run(thread_id)
    passed = run.status == "completed" and is_right(run.values, answer)
    return passed, sum(call.kind == "model" for call in run.calls)


def retry(mv, number, calls):
    """Run the task again until it passes or has used so many calls, and at least often enough for a rate."""
    results, spent, first_pass = [], 0, None
    while len(results) < RETRIES_FOR_A_RATE or (first_pass is None and spent < calls):
        passed, used = attempt(mv, f"retry-{number}-{len(results)}", number)
        results.append(passed)
        spent += used
        if passed and first_pass is None and spent <= calls:
            first_pass = spent
    return {"retry_calls": first_pass or calls, "retried": bool(first_pass), "retries": results[:RETRIES_FOR_A_RATE]}


def study(mv, number, **options):
    fix = mv.repair(f"problem-{number}", is_right, reference_outputs=problem(number)[1], **options)
    replays = [mv.replay(fix.branch) for _ in range(RETRIES_FOR_A_RATE if fix.branch else 0)]
    # Rollouts that an interrupted study had paid for are not in `cost`.
    calls = round(fix.cost.model_calls * (1 + fix.reused / max(fix.cost.rollouts, 1)))
    return {
        "problem": number,
        "verdict": fix.verdict,
        "scope": fix.scope,
        "calls": calls,
        "replays": [run.status == "completed" and is_right(run.values, problem(number)[1]) for run in replays],
        "finding": fix.diff or fix.summary,
        **retry(mv, number, calls),
    }


def report(rows):
    def line(name, mended, calls, again):
        share = f"{sum(again)} of {len(again)}"
        print(f"{name:8} {sum(mended):3} of {len(rows)} {sum(calls) / len(rows):12.0f} {share:>22}")

    print(f"\n{'':8} {'mended':>9} {'calls a run':>12} {'passes when run again':>22}")
    fixed = [row["verdict"] == "fixed" for row in rows]
    line("repair", fixed, [row["calls"] for row in rows], [each for row in rows for each in row["replays"]])
    again = [each for row in rows for each in row["retries"]]
    line("retry", [row["retried"] for row in rows], [row["retry_calls"] for row in rows], again)


def run_study(model, folder, failures, *, problems=500, **options):
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "results.jsonl"
    rows = [json.loads(line) for line in log.read_text(encoding="utf-8").splitlines()] if log.exists() else []
    with MultiverseSaver(folder / "runs.db") as saver:
        mv, failed = build(model, saver), []
        for number in range(problems):
            failed += [] if attempt(mv, f"problem-{number}", number)[0] else [number]
            if len(failed) == failures:
                break
        print(f"{len(failed)} of {number + 1} runs failed.", flush=True)
        for number in failed[len(rows) :]:
            rows.append(row := study(mv, number, **options))
            with log.open("a", encoding="utf-8") as file:
                print(json.dumps(row), file=file)
            print(f"{problem(number)[0]}\n{row['verdict']} in {row['calls']} calls\n{row['finding']}\n", flush=True)
    if rows:
        report(rows)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="provider:name, as init_chat_model takes it")
    parser.add_argument("--base-url", help="of a server that speaks the provider's protocol")
    parser.add_argument("--proposer", help="provider:name of a model that proposes fixes")
    parser.add_argument("--folder", type=Path, default=Path("calculator-study"))
    parser.add_argument("--failures", type=int, default=20)
    parser.add_argument("--budget", type=int, default=200, help="live calls for each repair")
    parser.add_argument("--concurrency", type=int, default=4)
    given = parser.parse_args()
    server = {"base_url": given.base_url} if given.base_url else {}
    model = init_chat_model(given.model, temperature=0.7, max_tokens=48, **server)
    options = {"budget": given.budget, "concurrency": given.concurrency, "proposer": given.proposer}
    run_study(model, given.folder, given.failures, scope="run", **options)


if __name__ == "__main__":
    main()
