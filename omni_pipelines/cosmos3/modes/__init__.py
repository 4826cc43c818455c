"""Each mode plans a call without weights, and then generates from that plan."""
