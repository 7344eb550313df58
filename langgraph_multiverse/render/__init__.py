"""Plain data as text, HTML and SVG, for notebooks, reports, the command line and the console.

It knows no run or result: `records/views.py` makes plain data of those. `pages` draws that with `templates/`, which
call `timeline`, `tree` and `charts` for their geometry. `formats` words numbers and times, `digests` puts a message or
an update in a line, and `markdown` writes a backtest for a pull request.
"""
