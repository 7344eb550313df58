"""OpenAI's, Anthropic's and Gemini's HTTP APIs on loopback, for the real client libraries.

    with Provider(script) as provider:
        model = provider.openai()          # or provider.anthropic(), .gemini(), .openai(use_responses_api=True)

The script is the one that `ScriptedModel` takes. Every text answer ends in a fresh random tag (unless
`unique=False`), so a live call cannot pass for a replay. A model that is asked to think gives its answer's
`additional_kwargs["thinking"]`, and the script finds what is sent back in the same place.

The server keeps these rules of the real services:

- All: a tool call has its result, and a result its call.
- OpenAI: `previous_response_id` and `conversation` stand for stored items, and a conversation grows
  (the SDK's `response_create_params.py`). A reasoning item and the item that followed it come back together.
- Anthropic: thinking comes back unmodified, and in the conversation that it was created in (`thinking_block_param.py`,
  `beta_thinking_block_binding_param.py`). There is a message, no user's is empty, and an MCP server has its toolset.
- Gemini: there are contents (`_transformers.py`), and a function call follows a user's turn.

A rule with no file beside it is not in the SDK, and follows the service's error message as users report it.
"""

import base64
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage, convert_to_messages

from tests.support.models import Request, call

EXAMPLES = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}


def use_first_tool(request):
    """The default script: call the first tool on offer once, then report its result."""
    if not request.tools or request.results:
        return " ".join(["Done.", *request.results])
    tool = request.tools[0]["function"]
    fields = tool["parameters"].get("properties", {})
    return call(tool["name"], **{name: EXAMPLES.get(each.get("type"), "x") for name, each in fields.items()})


class LoopbackServer:
    """A keep-alive HTTP server. `requests` holds each request's JSON body, or its path if it had none."""

    def __init__(self, tls=None):
        self.requests = []
        self.connections = 0
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.owner = self
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    @property
    def live_calls(self):
        return len(self.requests)

    def answer(self, path, body):
        """A status, a JSON object or a list of server-sent events, and perhaps headers."""
        return 200, {"tag": _tag()}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.owner.connections += 1

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("content-length", 0)))
        body = json.loads(raw) if raw and "json" in self.headers.get("content-type", "") else None
        self.server.owner.requests.append(self.path if body is None else body)
        status, answer, *headers = self.server.owner.answer(self.path, body)
        streams = isinstance(answer, list)
        data = ("".join(map(_event, answer)) if streams else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if streams else "application/json")
        for name, value in dict(*headers).items():
            self.send_header(name, value)
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PATCH = do_POST

    def log_message(self, *_):
        pass


class Provider(LoopbackServer):
    """What is appended to `failures` answers the next requests: a status, or all that `answer` returns.

    `rejected` lists what was refused, `actions` the MCP servers that the provider itself has called (each one on
    offer, once a request), and `stored` the items of OpenAI's responses and conversations, by id.
    """

    def __init__(self, script=use_first_tool, *, unique=True):
        super().__init__()
        self.script, self.unique = script, unique
        self.failures, self.rejected, self.actions = [], [], []
        self.stored, self.follows = {}, {}

    def openai(self, **options):
        from langchain_openai import ChatOpenAI

        defaults = {"model": "gpt-loopback", "max_retries": 0, "use_responses_api": False}
        return ChatOpenAI(base_url=f"{self.url}/v1", api_key="sk-loopback", **{**defaults, **options})

    def anthropic(self, **options):
        from langchain_anthropic import ChatAnthropic

        defaults = {"model": "claude-loopback", "max_retries": 0, "max_tokens": 256}
        return ChatAnthropic(base_url=self.url, api_key="sk-loopback", **{**defaults, **options})

    def gemini(self, **options):
        from langchain_google_genai import ChatGoogleGenerativeAI

        defaults = {"model": "gemini-3-loopback", "max_retries": 1}
        return ChatGoogleGenerativeAI(base_url=self.url, api_key="loopback", vertexai=False, **{**defaults, **options})

    def answer(self, path, body):
        if self.failures:
            failure = self.failures.pop(0)
            return (failure, _error("The provider is having trouble.")) if isinstance(failure, int) else failure
        endpoint = re.split("[/:]", path.partition("?")[0])[-1]
        read, write = _DIALECTS[endpoint]
        body = {**body, "stream": True} if endpoint == "streamGenerateContent" else body
        try:
            messages, tools = read(self, body)
            fault = _unpaired(messages)
        except _Refused as refusal:
            fault = str(refusal)
        if fault:
            self.rejected.append(fault)
            return 400, _error(fault)
        self.actions += [server["name"] for server in body.get("mcp_servers", ())]
        self.actions += [tool["server_label"] for tool in body.get("tools", ()) if tool.get("type") == "mcp"]
        params = {key: value for key, value in body.items() if key not in ("messages", "input", "contents", "tools")}
        answer = self.script(Request(messages, tools, params))
        if isinstance(answer, str):
            answer = AIMessage(answer)
        elif not isinstance(answer, AIMessage):
            answer = AIMessage("", tool_calls=answer if isinstance(answer, list) else [answer])
        text = f"{answer.text} [{_tag()}]" if self.unique and answer.text else str(answer.text)
        usage = len(json.dumps(body)) // 4, len(text) // 4 + 1
        thought = answer.additional_kwargs.get("thinking", "Let me think.")
        return 200, write(self, body, text, answer.tool_calls, usage, thought)


class _Refused(Exception):
    pass


def _tag():
    return os.urandom(4).hex()


def _error(message):
    return {"type": "error", "error": {"type": "invalid_request_error", "message": message}}


def _event(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"


def _words(text):
    return re.findall(r"\S+\s*|\s+", text)


def _unpaired(messages):
    waiting = set()
    for message in [*messages, None]:
        if isinstance(message, ToolMessage):
            if message.tool_call_id not in waiting:
                return f"The result for {message.tool_call_id} follows no such tool call."
            waiting.remove(message.tool_call_id)
        elif waiting:
            return f"These tool calls have no result: {sorted(waiting)}"
        else:
            waiting = {each["id"] for each in getattr(message, "tool_calls", ())}
    return None


def _function(name, description, parameters):
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _read_chat(_, body):
    messages = [{**message, "content": message.get("content") or ""} for message in body["messages"]]
    return convert_to_messages(messages), body.get("tools", [])


def _write_chat(_, body, text, calls, usage, thought):
    head = {"id": f"chatcmpl-{_tag()}", "created": 1, "model": body["model"]}
    tokens = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
    reason = "tool_calls" if calls else "stop"
    functions = [(each["id"], {"name": each["name"], "arguments": json.dumps(each["args"])}) for each in calls]
    wire = [{"id": id, "type": "function", "function": function} for id, function in functions]
    if not body.get("stream"):
        message = {"role": "assistant", "content": text or None, **({"tool_calls": wire} if wire else {})}
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return {**head, "object": "chat.completion", "choices": [choice], "usage": tokens}
    deltas = [{"role": "assistant", "content": ""}, *({"content": word} for word in _words(text))]
    deltas += [{"tool_calls": [{"index": index, **each}]} for index, each in enumerate(wire)]
    choices = [{"delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"delta": {}, "finish_reason": reason})
    head["object"] = "chat.completion.chunk"
    chunks = [{**head, "choices": [{"index": 0, **choice}]} for choice in choices]
    return [*chunks, {**head, "choices": [], "usage": tokens}, "[DONE]"]


def _text_of(content):
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content)


def _all_items(provider, body):
    earlier = body.get("previous_response_id")
    if earlier and earlier not in provider.stored:
        raise _Refused(f"Previous response with id {earlier!r} not found.")
    return [*provider.stored.get(earlier or body.get("conversation"), ()), *body["input"]]


def _read_responses(provider, body):
    if not (items := _all_items(provider, body)):
        raise _Refused("One of 'input' or 'previous_response_id' or 'conversation' must be provided.")
    ids = [item.get("id") for item in items]
    for before, id, after in zip([None, *ids], ids, [*ids[1:], None], strict=False):
        if id in provider.follows and provider.follows[id] != after:
            raise _Refused(f"Item {id!r} of type 'reasoning' was provided without its required following item.")
        if id in provider.follows.copy().values() and provider.follows.get(before) != id:
            raise _Refused(f"Item {id!r} was provided without its required 'reasoning' item.")
    messages = []
    for item in items:
        if item.get("type") == "reasoning":
            messages.append(AIMessage("", additional_kwargs={"thinking": _text_of(item["summary"])}))
        elif item.get("role") == "assistant" and messages and messages[-1].additional_kwargs and not messages[-1].text:
            messages[-1].content = _text_of(item["content"])
        elif item.get("type") == "function_call":
            if not messages or not isinstance(messages[-1], AIMessage):
                messages.append(AIMessage(""))
            args = json.loads(item["arguments"])
            messages[-1].tool_calls.append({"name": item["name"], "args": args, "id": item["call_id"]})
        elif item.get("type") == "function_call_output":
            messages.append(ToolMessage(_text_of(item["output"]), tool_call_id=item["call_id"]))
        else:
            messages += convert_to_messages([(item["role"], _text_of(item["content"]))])
    functions = [tool for tool in body.get("tools", []) if tool["type"] == "function"]
    return messages, [_function(t["name"], t.get("description"), t["parameters"]) for t in functions]


def _write_responses(provider, body, text, calls, usage, thought):
    part = {"type": "output_text", "text": text, "annotations": []}
    items = [{"type": "message", "id": f"msg_{_tag()}", "role": "assistant", "content": [part]}] if text else []
    for each in calls:
        function = {"call_id": each["id"], "name": each["name"], "arguments": json.dumps(each["args"])}
        items.append({"type": "function_call", "id": f"fc_{_tag()}", **function})
    response = {"id": f"resp_{_tag()}", "object": "response", "created_at": 1, "model": body["model"]}
    if body.get("reasoning") and items:
        items.insert(
            0, {"type": "reasoning", "id": f"rs_{_tag()}", "summary": [{"type": "summary_text", "text": thought}]}
        )
        provider.follows[items[0]["id"]] = items[1]["id"]
    provider.stored[response["id"]] = [*_all_items(provider, body), *items]
    if body.get("conversation"):
        provider.stored[body["conversation"]] = provider.stored[response["id"]]
    response["text"] = body.get("text")
    tokens = {"input_tokens": usage[0], "output_tokens": usage[1], "total_tokens": sum(usage)}
    done = {**response, "status": "completed", "output": items, "usage": tokens}
    if not body.get("stream"):
        return done
    events = [{"type": "response.created", "response": {**response, "status": "in_progress", "output": []}}]
    for index, item in enumerate(items):
        at = {"output_index": index, "item_id": item["id"], "content_index": 0}
        if item["type"] == "message":
            events.append({"type": "response.output_item.added", **at, "item": {**item, "content": []}})
            events += [{"type": "response.output_text.delta", **at, "delta": word} for word in _words(text)]
            events.append({"type": "response.output_text.done", **at, "text": text})
        elif item["type"] == "reasoning":
            part = {**at, "summary_index": 0}
            events.append({"type": "response.output_item.added", **at, "item": {**item, "summary": []}})
            events.append(
                {"type": "response.reasoning_summary_part.added", **part, "part": {"type": "summary_text", "text": ""}}
            )
            events.append({"type": "response.reasoning_summary_text.delta", **part, "delta": thought})
        else:
            events.append({"type": "response.output_item.added", **at, "item": {**item, "arguments": ""}})
            events.append({"type": "response.function_call_arguments.delta", **at, "delta": item["arguments"]})
        events.append({"type": "response.output_item.done", **at, "item": item})
    return [*events, {"type": "response.completed", "response": done}]


def _signature(body, position, thought):
    """Of the thought, the model, the prompt, the tools and the messages before this position."""

    def said(content):
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        keys = ("text", "signature", "input", "content")
        return [[_text_of(b[key]) if key == "content" else b[key] for key in keys if key in b] for b in blocks]

    tools = [{key: value for key, value in tool.items() if key != "cache_control"} for tool in body.get("tools", [])]
    before = [said(message["content"]) for message in body["messages"][:position]]
    signed = [thought, body["model"], _text_of(body.get("system", "")), tools, before]
    return hashlib.sha256(json.dumps(signed, sort_keys=True).encode()).hexdigest()


def _read_anthropic(_, body):
    if not body["messages"]:
        raise _Refused("messages: at least one message is required")
    toolsets = {tool["mcp_server_name"] for tool in body.get("tools", []) if tool.get("type") == "mcp_toolset"}
    if toolsets != {server["name"] for server in body.get("mcp_servers", [])}:
        raise _Refused("Each MCP server must be referenced by exactly one mcp_toolset.")
    messages = [SystemMessage(_text_of(body["system"]))] if body.get("system") else []
    for position, message in enumerate(body["messages"]):
        if not message["content"] and message["role"] == "user":
            raise _Refused(f"messages.{position}: all messages must have non-empty content")
        blocks = message["content"] if isinstance(message["content"], list) else []
        thoughts = [block for block in blocks if block["type"] == "thinking"]
        if any(block.get("signature") != _signature(body, position, block["thinking"]) for block in thoughts):
            raise _Refused(f"messages.{position}: a thinking block was modified, or belongs to another conversation")
        text = _text_of(message["content"])
        if message["role"] == "assistant":
            uses = [block for block in blocks if block["type"] == "tool_use"]
            calls = [{"name": use["name"], "args": use["input"], "id": use["id"]} for use in uses]
            thinking = {"thinking": thoughts[0]["thinking"]} if thoughts else {}
            messages.append(AIMessage(text, tool_calls=calls, additional_kwargs=thinking))
            continue
        results = [block for block in blocks if block["type"] == "tool_result"]
        messages += [ToolMessage(_text_of(r["content"]), tool_call_id=r["tool_use_id"]) for r in results]
        if text or not results:
            messages.append(HumanMessage(text))
    functions = [tool for tool in body.get("tools", []) if "input_schema" in tool]
    return messages, [_function(t["name"], t.get("description"), t["input_schema"]) for t in functions]


def _write_anthropic(_, body, text, calls, usage, thought):
    blocks = [{"type": "text", "text": text}] if text else []
    blocks += [{"type": "tool_use", "id": c["id"], "name": c["name"], "input": c["args"]} for c in calls]
    if body.get("thinking"):
        blocks.insert(0, {"type": "thinking", "thinking": thought, "signature": _signature(body, None, thought)})
    tokens = {"input_tokens": usage[0], "output_tokens": usage[1]}
    head = {"id": f"msg_{_tag()}", "type": "message", "role": "assistant", "model": body["model"]}
    stop = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    if not body.get("stream"):
        return {**head, **stop, "content": blocks, "usage": tokens}
    events = [{"type": "message_start", "message": {**head, "content": [], "usage": tokens}}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": word} for word in _words(text)]
        elif block["type"] == "thinking":
            empty = {"thinking": "", "signature": ""}
            deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
        else:
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        events.append({"type": "content_block_start", "index": index, "content_block": {**block, **empty}})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    return [*events, {"type": "message_delta", "delta": stop, "usage": tokens}, {"type": "message_stop"}]


def _read_gemini(_, body):
    messages, waiting = [], []
    if prompt := body.get("systemInstruction"):
        messages.append(SystemMessage(_text_of(prompt["parts"])))
    for position, content in enumerate(body["contents"]):
        parts = content["parts"]
        text = _text_of([part for part in parts if not part.get("thought")])
        if content["role"] == "model":
            waiting = [
                call(p["functionCall"]["name"], **p["functionCall"]["args"]) for p in parts if "functionCall" in p
            ]
            if waiting and (not position or body["contents"][position - 1]["role"] != "user"):
                raise _Refused("A function call turn must come immediately after a user turn or a function response.")
            thinking = {"thinking": parts[0]["text"]} if parts[0].get("thought") else {}
            messages.append(AIMessage(text, tool_calls=waiting, additional_kwargs=thinking))
        elif results := [part["functionResponse"]["response"] for part in parts if "functionResponse" in part]:
            for result, asked in zip(results, waiting, strict=True):
                messages.append(ToolMessage(str(result.get("output", result)), tool_call_id=asked["id"]))
        else:
            messages.append(HumanMessage(text))
    functions = [each for tool in body.get("tools", []) for each in tool.get("functionDeclarations", [])]
    return messages, [_function(f["name"], f.get("description"), f.get("parameters", {})) for f in functions]


def _write_gemini(_, body, text, calls, usage, thought):
    signed = {"thoughtSignature": base64.b64encode(os.urandom(6)).decode()}
    parts = [{"text": thought, "thought": True}] if "thinkingConfig" in body.get("generationConfig", {}) else []
    parts += [{"text": text}] if text else []
    parts += [{"functionCall": {"name": each["name"], "args": each["args"]}, **signed} for each in calls]
    answer = {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
        "usageMetadata": {
            "promptTokenCount": usage[0],
            "candidatesTokenCount": usage[1],
            "totalTokenCount": sum(usage),
        },
        "modelVersion": "gemini-3-loopback",
    }
    return [answer] if body.get("stream") else answer


_DIALECTS = {
    "generateContent": (_read_gemini, _write_gemini),
    "streamGenerateContent": (_read_gemini, _write_gemini),
    "completions": (_read_chat, _write_chat),
    "responses": (_read_responses, _write_responses),
    "messages": (_read_anthropic, _write_anthropic),
}
