"""Drawing rollouts: several at a time, paid from one budget, judged and stored."""
