"""OpenAI's and Anthropic's HTTP APIs on loopback, for the real client libraries.

    with Provider(script) as provider:
        model = provider.openai()          # or provider.anthropic(), provider.openai(use_responses_api=True)

The script is the one that `ScriptedModel` takes. Every text answer ends in a fresh random tag (unless
`unique=False`), so a live call cannot pass for a replay. Like the real services, the server refuses a
conversation in which a tool call lacks its result, or a result its call.
"""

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
        """A status, and a JSON object or a list of server-sent events."""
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
        status, answer = self.server.owner.answer(self.path, body)
        streams = isinstance(answer, list)
        data = ("".join(map(_event, answer)) if streams else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if streams else "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PATCH = do_POST

    def log_message(self, *_):
        pass


class Provider(LoopbackServer):
    """Statuses appended to `failures` answer the next requests. `rejected` lists what was refused."""

    def __init__(self, script=use_first_tool, *, unique=True):
        super().__init__()
        self.script, self.unique = script, unique
        self.failures, self.rejected = [], []

    def openai(self, **options):
        from langchain_openai import ChatOpenAI

        defaults = {"model": "gpt-loopback", "max_retries": 0, "use_responses_api": False}
        return ChatOpenAI(base_url=f"{self.url}/v1", api_key="sk-loopback", **{**defaults, **options})

    def anthropic(self, **options):
        from langchain_anthropic import ChatAnthropic

        defaults = {"model": "claude-loopback", "max_retries": 0, "max_tokens": 256}
        return ChatAnthropic(base_url=self.url, api_key="sk-loopback", **{**defaults, **options})

    def answer(self, path, body):
        if self.failures:
            return self.failures.pop(0), _error("The provider is having trouble.")
        read, write = _DIALECTS[path.partition("?")[0].rpartition("/")[2]]
        messages, tools = read(body)
        if fault := _unpaired(messages):
            self.rejected.append(fault)
            return 400, _error(fault)
        params = {key: value for key, value in body.items() if key not in ("messages", "input", "tools")}
        answer = self.script(Request(messages, tools, params))
        if isinstance(answer, str):
            answer = AIMessage(answer)
        elif not isinstance(answer, AIMessage):
            answer = AIMessage("", tool_calls=answer if isinstance(answer, list) else [answer])
        text = f"{answer.text} [{_tag()}]" if self.unique and answer.text else str(answer.text)
        usage = len(json.dumps(body)) // 4, len(text) // 4 + 1
        return 200, write(body, text, answer.tool_calls, usage)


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


def _read_chat(body):
    messages = [{**message, "content": message.get("content") or ""} for message in body["messages"]]
    return convert_to_messages(messages), body.get("tools", [])


def _write_chat(body, text, calls, usage):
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


def _read_responses(body):
    messages = []
    for item in body["input"]:
        if item.get("type") == "function_call":
            if not isinstance(messages[-1], AIMessage):
                messages.append(AIMessage(""))
            args = json.loads(item["arguments"])
            messages[-1].tool_calls.append({"name": item["name"], "args": args, "id": item["call_id"]})
        elif item.get("type") == "function_call_output":
            messages.append(ToolMessage(_text_of(item["output"]), tool_call_id=item["call_id"]))
        else:
            messages += convert_to_messages([(item["role"], _text_of(item["content"]))])
    return messages, [_function(t["name"], t.get("description"), t["parameters"]) for t in body.get("tools", [])]


def _write_responses(body, text, calls, usage):
    part = {"type": "output_text", "text": text, "annotations": []}
    items = [{"type": "message", "id": f"msg_{_tag()}", "role": "assistant", "content": [part]}] if text else []
    for each in calls:
        function = {"call_id": each["id"], "name": each["name"], "arguments": json.dumps(each["args"])}
        items.append({"type": "function_call", "id": f"fc_{_tag()}", **function})
    response = {"id": f"resp_{_tag()}", "object": "response", "created_at": 1, "model": body["model"]}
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
        else:
            events.append({"type": "response.output_item.added", **at, "item": {**item, "arguments": ""}})
            events.append({"type": "response.function_call_arguments.delta", **at, "delta": item["arguments"]})
        events.append({"type": "response.output_item.done", **at, "item": item})
    return [*events, {"type": "response.completed", "response": done}]


def _read_anthropic(body):
    messages = [SystemMessage(_text_of(body["system"]))] if body.get("system") else []
    for message in body["messages"]:
        blocks = message["content"] if isinstance(message["content"], list) else []
        text = _text_of(message["content"])
        if message["role"] == "assistant":
            uses = [block for block in blocks if block["type"] == "tool_use"]
            calls = [{"name": use["name"], "args": use["input"], "id": use["id"]} for use in uses]
            messages.append(AIMessage(text, tool_calls=calls))
            continue
        results = [block for block in blocks if block["type"] == "tool_result"]
        messages += [ToolMessage(_text_of(r["content"]), tool_call_id=r["tool_use_id"]) for r in results]
        if text or not results:
            messages.append(HumanMessage(text))
    tools = [_function(t["name"], t.get("description"), t["input_schema"]) for t in body.get("tools", [])]
    return messages, tools


def _write_anthropic(body, text, calls, usage):
    blocks = [{"type": "text", "text": text}] if text else []
    blocks += [{"type": "tool_use", "id": c["id"], "name": c["name"], "input": c["args"]} for c in calls]
    tokens = {"input_tokens": usage[0], "output_tokens": usage[1]}
    head = {"id": f"msg_{_tag()}", "type": "message", "role": "assistant", "model": body["model"]}
    stop = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    if not body.get("stream"):
        return {**head, **stop, "content": blocks, "usage": tokens}
    events = [{"type": "message_start", "message": {**head, "content": [], "usage": tokens}}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": word} for word in _words(text)]
        else:
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        events.append({"type": "content_block_start", "index": index, "content_block": {**block, **empty}})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    return [*events, {"type": "message_delta", "delta": stop, "usage": tokens}, {"type": "message_stop"}]


_DIALECTS = {
    "completions": (_read_chat, _write_chat),
    "responses": (_read_responses, _write_responses),
    "messages": (_read_anthropic, _write_anthropic),
}
