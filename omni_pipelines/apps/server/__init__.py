"""The HTTP server: OpenAI's routes as vLLM-Omni has them for Cosmos3, and OpenPI's websocket."""
