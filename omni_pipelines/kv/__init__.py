"""K/V caches: bookkeeping in integers, apart from the tensors that it describes."""
