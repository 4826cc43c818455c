"""The decoder layer and its parts. Every network here is built from them."""
