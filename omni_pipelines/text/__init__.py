"""Language models: tokenization, the engine and its decoding strategies."""
