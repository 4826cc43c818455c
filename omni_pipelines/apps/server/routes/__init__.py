"""The HTTP routes. The robots' websocket has a protocol of its own, in robots.py."""
