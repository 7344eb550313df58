"""What this package knows about model providers, taken from the source of their SDKs. It imports none of them.

`tools` reads tool definitions, `messages` keeps an edited message acceptable, `history` does the same for a whole
conversation, `cache_marks` keeps prompt caching through edits, `actions` finds what a provider would do inside a
call, and `failures` says which errors pass.
"""
