"""Chooses the fastest exact way to run a call within a budget of memory. It only adds up bytes."""

from dataclasses import dataclass

from omni_pipelines.cosmos3.demand import Demand, Weights
from omni_pipelines.spec.limits import gib

LAYERS_IN_FLIGHT = 2  # A streamed layer runs while the next is copied.


@dataclass(frozen=True, kw_only=True)
class Way:
    layers: int  # of the generation tower
    resident_layers: int  # while it denoises
    layers_in_encode: int
    layers_in_decode: int
    streams_text: bool
    tiled: bool
    peak: int  # bytes

    @property
    def moves_aside(self) -> bool:
        """Whether resident layers make room for the VAE."""
        return min(self.layers_in_encode, self.layers_in_decode) < self.resident_layers

    def __str__(self) -> str:
        streamed = ["the text tower"] if self.streams_text else []
        if self.resident_layers < self.layers:
            streamed.append(f"{self.layers - self.resident_layers} of {self.layers} layers")
        parts = [f"streaming {' and '.join(streamed)}" if streamed else "keeping all weights in memory"]
        if self.moves_aside:
            parts.append("moving layers aside for the VAE")
        if self.tiled:
            parts.append("decoding in tiles")
        return ", ".join(parts)


class DoesNotFitError(MemoryError):
    """No exact way fits. `needed` is the least that one takes, and `needed_quantized` is set if int8 would fit."""

    def __init__(
        self, needed: int, budget: int, needed_quantized: int | None = None, advice: str | None = None
    ) -> None:
        super().__init__(needed, budget, needed_quantized, advice)
        self.needed, self.budget, self.needed_quantized, self.advice = needed, budget, needed_quantized, advice

    def __str__(self) -> str:
        advice = self.advice or "Try a smaller size or batch, or Cosmos3-Edge."
        if self.needed_quantized is not None:
            advice = (
                f'Only 8-bit weights would fit, in {gib(self.needed_quantized)}: load with quantize="int8" '
                "(--quantize int8), which changes the result a little."
            )
        amount = "a little more than" if gib(self.needed) == gib(self.budget) else "at least"
        return f"This needs {amount} {gib(self.needed)}, and there is room for {gib(self.budget)}. {advice}"


def fastest_way(weights: Weights, demand: Demand, budget: int, *, may_keep_text: bool) -> Way:
    """If nothing fits, this is the leanest way, whose peak is over the budget.

    The text tower goes first, since it runs once for each prompt. The VAE rather gets the layers' room than works in
    tiles, which would cost more than copying them back.
    """
    if may_keep_text and (whole := _resident_way(weights, demand)).peak + demand.spare <= budget:
        return whole
    fixed = weights.fixed + demand.lasting

    def fitting(working: int, most: int) -> int:
        return min(most, max(0, (budget - fixed - demand.spare - working) // max(weights.layer, 1)))

    denoising = denoising_bytes(weights, demand, streams_layers=False)
    resident = fitting(denoising, weights.layers)
    if resident < weights.layers:
        denoising = denoising_bytes(weights, demand, streams_layers=True)
        resident = fitting(denoising, weights.layers)
    tiled = fixed + demand.decode > budget and demand.tiled_decode < demand.decode
    decoding = demand.tiled_decode if tiled else demand.decode
    in_encode, in_decode = fitting(demand.encode, resident), fitting(decoding, resident)
    phases = ((in_encode, demand.encode), (resident, denoising), (in_decode, decoding))
    return Way(
        layers=weights.layers,
        resident_layers=resident,
        layers_in_encode=in_encode,
        layers_in_decode=in_decode,
        streams_text=weights.text_tower > 0,
        tiled=tiled,
        peak=fixed + max(layers * weights.layer + working for layers, working in phases),
    )


def _resident_way(weights: Weights, demand: Demand) -> Way:
    packing = weights.layer  # A layer's weights are joined as they arrive.
    working = max(demand.most(tiled=False), demand.lasting + packing)
    return Way(
        layers=weights.layers,
        resident_layers=weights.layers,
        layers_in_encode=weights.layers,
        layers_in_decode=weights.layers,
        streams_text=False,
        tiled=False,
        peak=weights.fixed + weights.text_tower + weights.layers * weights.layer + working,
    )


def denoising_bytes(weights: Weights, demand: Demand, *, streams_layers: bool) -> int:
    """With the streamed layers that are on the device. The text tower's are gone before the first step."""
    in_flight = min(LAYERS_IN_FLIGHT, weights.layers) if streams_layers else 0
    return max(demand.prefill + LAYERS_IN_FLIGHT * weights.text_layer, demand.step + in_flight * weights.layer)
