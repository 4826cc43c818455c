"""Step plans: a few of the steps of a schedule, with fitted jumps between them."""
