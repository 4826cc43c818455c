"""The settings and statistics of a text engine's K/V cache."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, DirectoryPath, Field, NonNegativeInt, PositiveInt, model_validator

from omni_pipelines.spec.errors import ArgumentError

DEFAULT_PRIORITY = 35
Priority = Annotated[int, Field(ge=0, le=100)]
V2_ONLY = (
    "enable_block_reuse",
    "enable_partial_reuse",
    "host_cache_size",
    "disk_cache_size",
    "disk_cache_path",
    "secondary_offload_min_priority",
    "max_snapshot_bytes",
)


class KVCacheConfig(BaseModel):
    """The settings of a `TextPipeline`'s K/V cache.

    The quota on the device, which may be a CPU, is the smallest of `max_tokens`, `max_gpu_total_bytes` and
    `free_gpu_memory_fraction`. Without any of them it is 0.9 of a GPU's free memory, or 0.25 on a CPU and for Cosmos3's
    reasoner. It is fixed at the first request, and memory is allocated as it is needed.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    use_kv_cache_manager_v2: bool | Literal["auto"] = "auto"
    """`"auto"` asks the model's class, and every supported one prefers V2. V1 reuses no prefix and has no lower tiers,
    so it recomputes a request that it had to preempt."""
    tokens_per_block: Annotated[int, Field(ge=2)] = 32
    """The tokens in a page, a power of two."""
    max_tokens: PositiveInt | None = None
    """The quota in tokens. It does not count a hybrid model's live recurrent states."""
    max_gpu_total_bytes: PositiveInt | None = None
    """The quota in bytes."""
    free_gpu_memory_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The quota as a fraction of the device's free memory."""
    profile_memory: bool = True
    """First set aside the memory of the largest forward pass, which is measured on a GPU and estimated on a CPU."""
    max_util_for_resume: Annotated[float, Field(gt=0, le=1)] = 0.95
    """No request starts or resumes while more than this fraction of the quota is in use."""
    enable_block_reuse: bool = True
    """Reuse the cached pages of a prompt's prefix."""
    enable_partial_reuse: bool = True
    """Also copy the matching start of a page, so that a prefix is reused to the token."""
    host_cache_size: NonNegativeInt = 0
    """The bytes of host memory for pages that are evicted from the device."""
    disk_cache_size: NonNegativeInt = 0
    """The bytes of disk space for pages that are evicted from the device or the host."""
    disk_cache_path: DirectoryPath | None = None
    """The folder of the disk tier. Its file has no name, and is deleted when the process ends."""
    secondary_offload_min_priority: Priority = DEFAULT_PRIORITY
    """Cached pages of a lower priority are dropped instead of offloaded. The default is 35, as for a request."""
    max_snapshot_bytes: NonNegativeInt | None = None
    """A bound on a hybrid model's snapshots, in all tiers together. With 0 none are taken. Without it, only the quota
    and the tiers bound them."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tokens_per_block & (self.tokens_per_block - 1):
            raise ArgumentError("`tokens_per_block` should be a power of two")
        if bool(self.disk_cache_size) != (self.disk_cache_path is not None):
            raise ArgumentError("`disk_cache_size` and `disk_cache_path` go together")
        return self


@dataclass
class KVCacheStats:
    """Free, cached and used pages are current counts on the device, and add up to its quota of pages.

    The fields from `reused_tokens` on are running totals.
    """

    free_pages: int = 0
    cached_pages: int = 0
    used_pages: int = 0
    offloaded_pages: int = 0  # on the host or the disk now
    used_states: int = 0  # a hybrid model's live recurrent states
    snapshots: int = 0  # its saved ones, in all tiers. Their pages count as cached or offloaded.
    reused_tokens: int = 0
    offloaded: int = 0
    onboarded: int = 0
    dropped: int = 0
    suspensions: int = 0
