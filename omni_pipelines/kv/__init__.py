"""Paged K/V caches. The bookkeeping uses page numbers only, and is separate from the tensors."""
