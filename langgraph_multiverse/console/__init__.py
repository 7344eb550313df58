"""The Multiverse Console, and the report that shows a run as it does. The web server loads only for `serve`.

`server` maps each URL to a function, whose first parameter is the `workspace`: all that one console has open. `web`
checks that function's other parameters and draws its answer, and `access` decides who may ask. Pages are drawn on the
server from `templates/`, and the scripts in `static/` swap parts of them.

- Pages: `run_list`, `stepping` (one run, step by step), `views` (its other tabs), `many_runs`, `downloads`.
- Buttons: `actions` and `analyses`. What takes long runs as one of the `jobs`.
- Beneath them: `edits` and `answering` read what was typed, and `findings` and `edit_tests` what is stored.

`reports` makes the file that stands alone.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
