"""Language models on the same decoder layer as Cosmos3."""
