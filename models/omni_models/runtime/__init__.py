"""How a network runs: compiling, CUDA graphs, several processes, streamed weights and the lock on the weights."""
