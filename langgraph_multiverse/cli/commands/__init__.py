"""The commands, one module for each group of them. `declaration` turns their functions into commands.

A function's docstring is its help, and what it returns is the exit code.
"""
