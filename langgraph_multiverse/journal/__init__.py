"""The record of a thread: its entries, the tree that they form, and the Merkle steps read from it."""
