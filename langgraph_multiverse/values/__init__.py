"""Values as plain data: their hashes, and what in them is secret.

Start at `hashing`, whose `plain`, `canonical` and `digest` the whole package uses. It takes the hash of an opaque
object from `contents`, and a model's reasoning or refusal from `reply_notes`. `secret_names` says what recording leaves
out by its name, and `withholding` replaces secrets wherever a run leaves its database.
"""
