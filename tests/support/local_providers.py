"""Ollama's and Bedrock's APIs, and OpenAI's for completions and embeddings, on loopback, for their real clients."""

import hashlib

from tests.support.providers import LoopbackServer
from tests.support.shapes import tag


def vector(text):
    return [byte / 255 for byte in hashlib.sha256(text.encode()).digest()[:8]]


class OtherProviders(LoopbackServer):
    """Each answer holds a fresh tag and costs 10 tokens."""

    def ollama(self, **options):
        from langchain_ollama import ChatOllama

        return ChatOllama(base_url=self.url, **{"model": "llama", **options})

    def ollama_text(self, **options):
        from langchain_ollama import OllamaLLM

        return OllamaLLM(base_url=self.url, **{"model": "llama", **options})

    def bedrock(self, **options):
        from langchain_aws import ChatBedrockConverse

        account = {"region_name": "us-east-1", "aws_access_key_id": "loopback", "aws_secret_access_key": "loopback"}
        return ChatBedrockConverse(endpoint_url=self.url, **account, **{"model": "amazon.nova-lite-v1:0", **options})

    def openai_text(self, **options):
        from langchain_openai import OpenAI

        return OpenAI(base_url=f"{self.url}/v1", api_key="sk-loopback", max_retries=0, **options)

    def embeddings(self, **options):
        from langchain_openai import OpenAIEmbeddings

        address = {"base_url": f"{self.url}/v1", "api_key": "sk-loopback"}
        return OpenAIEmbeddings(**address, check_embedding_ctx_length=False, max_retries=0, **options)

    def answer(self, path, body):
        # Ollama's async client would take a kept connection into the next event loop.
        return 200, self._answer(path, body), {"connection": "close"}

    def _answer(self, path, body):
        text, endpoint = f"said {tag()}", path.rpartition("/")[2]
        counts = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
        if endpoint == "embeddings":
            texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
            return {"data": [{"index": i, "embedding": vector(each)} for i, each in enumerate(texts)]}
        if endpoint == "completions":
            choices = [{"index": i, "text": f"{text} {i}", "finish_reason": "stop"} for i in range(len(body["prompt"]))]
            return {"choices": choices, "usage": counts}
        if endpoint == "converse":
            return {
                "output": {"message": {"role": "assistant", "content": [{"text": text}]}},
                "stopReason": "end_turn",
                "usage": {"inputTokens": 7, "outputTokens": 3, "totalTokens": 10},
                "metrics": {"latencyMs": 1},
            }
        said = {"message": {"role": "assistant", "content": text}} if endpoint == "chat" else {"response": text}
        return {**said, "done": True, "done_reason": "stop", "prompt_eval_count": 7, "eval_count": 3}
