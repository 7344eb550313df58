"""Plain data as text, HTML and SVG."""
