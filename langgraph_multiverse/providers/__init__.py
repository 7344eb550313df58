"""What this package knows about model providers, taken from the source of their SDKs. It imports none of them.

Start at `messages`, which keeps an edited answer acceptable to its provider; `history` does the same for a whole
conversation. `tools` reads tool definitions, and `actions` finds what a provider would itself do inside a call.
`cache_marks` keeps prompt caching through edits, while `caching` goes round the caches and seeds that would give one
answer twice. `failures` says which errors pass with time, and `prices` what a call costs.
"""
