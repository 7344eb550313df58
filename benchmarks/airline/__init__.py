"""A support agent, its customer and its stateful tools, made from real GPT-4o conversations of Sierra's tau-bench."""
