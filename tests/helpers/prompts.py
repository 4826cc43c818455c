"""Shows what reaches the transformer of a call's prompts."""


def framed(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n<|im_end|><|vision_start|>"


def observe(pipe, prompt="a", **arguments):
    """The texts and timesteps that reach the transformer, and how many branches ran on each step."""
    seen = []
    hook = pipe.transformer.register_forward_pre_hook(lambda _, args: seen.append(args))
    try:
        pipe(prompt, **{"height": 48, "width": 80, "num_inference_steps": 1, "output_type": "latent"} | arguments)
    finally:
        hook.remove()
    texts = [pipe.text_tokenizer.decode(branch.text_ids[0]) for branch in seen[0][0]]
    return texts, [int(timestep) for _, timestep in seen], [len(branches) for branches, _ in seen]
