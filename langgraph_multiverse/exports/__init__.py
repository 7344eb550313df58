"""A run as one portable file, and such a file back into a store.

Start at `bundle`, which writes and loads one; `file_format` is its envelope. On the way out, `stand_ins` replaces the
secrets. On the way in a file may come from anyone: `expansion` bounds what it unfolds into, `checks` its form, and
`untrusted` takes away its say in what runs for real.
"""
