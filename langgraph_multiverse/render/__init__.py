"""Plain data as text, HTML and SVG, for notebooks, reports, the command line and the console."""
