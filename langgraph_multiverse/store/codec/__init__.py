"""Between Python values and stored bytes. Nothing here touches a database.

- `nodes` is the encoding. `freezing` turns a value into nodes, and `thawing` turns them back.
- `graph_types` and `ids` are the compact forms of LangGraph's own objects, and of names, ids and times.
- `sealing` hashes, compresses and encrypts bytes, with `compression` and its built-in `dictionary`.
- `inert` reads objects without their classes, and `untrusted` those that came from a file.
"""
