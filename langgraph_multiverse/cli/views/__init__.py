"""What commands print. Each `*_views` module has text for people, and `documents` has the JSON for programs.

`progress` draws the bars, and `wording` has the phrases that the views share.
"""
