"""A refund agent on a real model, with three faults, repaired by us, by `gepa` and by plain retrying."""
