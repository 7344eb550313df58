"""Where candidate fixes come from: passing runs, masks and a proposer."""
