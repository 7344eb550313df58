"""All that rests on private parts of LangGraph, LangChain or Python: names, a loop's attributes, the call stack."""
