"""One guider of each kind that `guider` takes, and a plain loop that runs one over diffusers' transformer."""

from contextlib import ExitStack
from functools import partial

import diffusers.guiders as guiders
import torch

from tests.helpers.hand_packed import velocities

MOMENTUM = partial(
    guiders.AdaptiveProjectedGuidance,
    guidance_scale=4,
    adaptive_projected_guidance_momentum=-0.5,
    adaptive_projected_guidance_rescale=0.5,
    eta=0.2,
)
# Of five steps, it skips layers in steps 1 to 3 and has a negative branch in steps 2 to 4.
SKIP_LAYER = partial(
    guiders.SkipLayerGuidance, guidance_scale=3, skip_layer_guidance_layers=[1], skip_layer_guidance_stop=0.8, start=0.4
)
GUIDERS = {
    "classifier-free": partial(guiders.ClassifierFreeGuidance, guidance_scale=4, guidance_rescale=0.7, stop=0.8),
    "projected": MOMENTUM,
    "projected by frame": partial(MOMENTUM, adaptive_projected_guidance_norm_dim=(-1, -2, -4), start=0.2),
    "mix": partial(guiders.AdaptiveProjectedMixGuidance, adaptive_projected_guidance_start_step=1),
    "zero-star": partial(guiders.ClassifierFreeZeroStarGuidance, guidance_scale=4),
    "tangential": partial(guiders.TangentialClassifierFreeGuidance, guidance_scale=4, use_original_formulation=True),
    "magnitude-aware": partial(guiders.MagnitudeAwareGuidance, alpha=2),
    "skip-layer": SKIP_LAYER,
}


@torch.no_grad()
def guided_loop(transformer, ids, negative_ids, items, sigmas, new_guider, domain=0, used_width=None):
    """Each item's latents after Euler steps. Each has a guider of its own, driven as diffusers' pipelines do."""
    own_guiders = [new_guider() for _ in items]
    for step, (sigma, following) in enumerate(zip(sigmas, [*sigmas[1:], 0], strict=True)):
        predict = partial(velocities, transformer, items=items, timestep=1000 * sigma, domain=domain)
        predictions = {"pred_cond": predict(ids), "pred_uncond": predict(negative_ids)}
        with ExitStack() as stack:
            for index in own_guiders[0].config.get("skip_layer_guidance_layers", ()):
                stack.enter_context(transformer.layers[index].register_forward_hook(_keep_generation_input))
            predictions["pred_cond_skip"] = predict(ids)
        if used_width:
            for prediction in predictions.values():
                prediction[-1][:, used_width:] = 0

        for index, (item, guider) in enumerate(zip(items, own_guiders, strict=True)):
            guider.set_state(step, len(sigmas), torch.tensor(1000 * sigma))
            batches = guider.prepare_inputs({})
            for batch in batches:
                batch.noise_pred = predictions[getattr(batch, guider._identifier_key)][index][None]
                if isinstance(guider, guiders.MagnitudeAwareGuidance):  # It takes only [batch, tokens, channels].
                    batch.noise_pred = batch.noise_pred.reshape(1, -1, 1)
            moved = item.latents + (following - sigma) * guider(batches).pred.reshape(item.latents.shape)
            items = [*items[:index], item._replace(latents=moved), *items[index + 1 :]]
    return [item.latents for item in items]


def _keep_generation_input(layer, inputs, outputs):
    return outputs[0], inputs[1]
