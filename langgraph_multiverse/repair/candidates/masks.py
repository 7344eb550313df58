"""The masks that a repair may try: of whole inputs, and of their single sentences."""

from collections.abc import Callable, Iterator
from typing import Any

from langchain_core.documents import Document

from langgraph_multiverse.analysis.causes import NEEDED
from langgraph_multiverse.analysis.inputs import Input, maskable
from langgraph_multiverse.analysis.user_words import QUOTE, leaves
from langgraph_multiverse.records import interventions as kinds
from langgraph_multiverse.records.interventions import Intervention, Target
from langgraph_multiverse.repair import wording
from langgraph_multiverse.repair.changes import reworded, texts
from langgraph_multiverse.repair.evaluator import FixEvaluator
from langgraph_multiverse.values.hashing import plain

SENTENCE_NEEDED = 0.3
MAX_SENTENCES = 200

Masks = dict[Intervention, float]
"""Each with the prior chance that success needs what it takes away."""


def whole_inputs(evaluator: FixEvaluator, may_go: Callable[[str], bool]) -> Masks:
    """Without those that only pass on a chunk or a memory: a fault is better mended where it comes from.

    Of a tool that may not go, only the description is masked.
    """
    inputs = maskable(evaluator.run)
    sources = [item.mask for item in inputs if item.target.kind in ("chunk", "memory")]
    quoted = [
        text for mask in sources for text in leaves(_content(evaluator.changes(mask)[0].old)) if len(text) >= QUOTE
    ]
    inputs = [item for item in inputs if item.mask in sources or not _quotes(item, quoted)]
    prompts = [target.text for target in evaluator.run.targets("prompt")]
    masks: Masks = {}
    for item in inputs:
        if item.target.kind != "tool" or may_go(item.target.id):
            masks[_readable(item, prompts)] = NEEDED[item.target.kind]
        elif item.target.text.strip():
            masks[kinds.ToolSchemaPatch(target=item.mask.target, value="")] = SENTENCE_NEEDED
    return masks


def single_sentences(evaluator: FixEvaluator) -> Masks:
    """For an input that success needs, and that holds one wrong sentence among right ones."""
    inputs = sorted(maskable(evaluator.run), key=lambda item: item.target.kind != "chunk")
    wholes = evaluator.fitting(tuple(item.mask for item in inputs))
    by_text = dict(reversed([pair for whole in wholes for pair in _by_sentence(evaluator, whole)]))
    found = list(reversed(by_text.values()))
    return dict.fromkeys(found[:MAX_SENTENCES], SENTENCE_NEEDED)


def _by_sentence(evaluator: FixEvaluator, mask: Intervention) -> Iterator[tuple[str, Intervention]]:
    if is_tool := isinstance(mask, kinds.ToolMask):
        mask = kinds.ToolSchemaPatch(target=mask.target, value="")
    elif isinstance(mask, kinds.ToolResultSubstitution):
        # Once one sentence has gone, the result's hash would no longer match for the next.
        mask = mask.model_copy(update={"target": Target(call=mask.target.call)})
    change = evaluator.changes(mask)[0]
    before = both[0] if (both := texts(change)) else ""
    parts = wording.sentences(before)
    for part in parts if is_tool or len(parts) > 1 else ():
        # The white space stays, so that masks of neighbouring sentences do not get in each other's way.
        if before.count(part.strip()) == 1:
            yield part.strip(), reworded(change, part.strip(), "")


def _content(source: Any) -> Any:
    return source.page_content if isinstance(source, Document) else plain(source.value)


def _quotes(item: Input, quoted: list[str]) -> bool:
    text, kind = item.target.text, item.target.kind
    return kind != "tool" and any(quote in text or (kind == "clause" and text in quote) for quote in quoted)


def _readable(item: Input, prompts: list[str]) -> Intervention:
    """The same mask, targeted by its words, which say what it is and find it again in other runs."""
    text = item.target.text
    if item.target.kind == "clause" and all(prompt.count(text) <= 1 for prompt in prompts):
        return kinds.PromptClauseMask(target=Target(text=text))
    if item.target.kind == "message":
        return kinds.ContextMask(target=Target(text=text, artifact=item.target.hash))
    if item.target.kind == "chunk" and len(text) >= 20:
        return kinds.RetrievalSubstitution(target=Target(text=text), value=item.mask.value)
    return item.mask
