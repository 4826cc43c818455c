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
    """The smallest of the three limits on device memory is the quota. Memory is allocated on demand, up to it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    use_kv_cache_manager_v2: bool | Literal["auto"] = "auto"
    tokens_per_block: Annotated[int, Field(ge=2)] = 32
    max_tokens: PositiveInt | None = None
    max_gpu_total_bytes: PositiveInt | None = None
    free_gpu_memory_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    profile_memory: bool = True  # on a GPU, set aside what the largest forward pass needs before taking the fraction
    max_util_for_resume: Annotated[float, Field(gt=0, le=1)] = 0.95
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    host_cache_size: NonNegativeInt = 0  # bytes
    disk_cache_size: NonNegativeInt = 0
    disk_cache_path: DirectoryPath | None = None
    secondary_offload_min_priority: Priority = DEFAULT_PRIORITY
    max_snapshot_bytes: NonNegativeInt | None = None  # of a hybrid model's recurrent states, in all tiers together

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
