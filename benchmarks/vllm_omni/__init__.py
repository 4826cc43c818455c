"""Speed against vLLM-Omni, which caches text K/V as we do. Run `make bench-vllm-omni`."""
