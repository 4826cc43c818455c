"""The Cosmos3 transformer."""
