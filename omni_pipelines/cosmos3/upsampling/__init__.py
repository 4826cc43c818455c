"""Expands short prompts into the JSON captions that Cosmos3 was trained on."""
