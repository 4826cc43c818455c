"""Decides which requests make up the next forward pass. It counts tokens, and never looks inside a request."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

DEFAULT_MAX_TOKENS = 4096
MAX_SMALL_CALLS = 8  # submitted calls that hold memory at once, beside one that is too large to share a batch
_SMALL_STEP_TOKENS = 512  # A step of up to this size joins any batch that has room, since it costs the others little.

R = TypeVar("R", bound=Hashable)
C = TypeVar("C")


@dataclass
class Account:
    served_tokens: int  # virtual time, as in fair queuing: each step adds its tokens
    is_queued: bool = False
    tokens: int = 0  # of the queued step
    batch_key: Hashable = None  # Steps can share a batch if their keys are equal. None shares with nothing.
    runs_alone: bool = False  # since a batch that it was in has failed


class Scheduler(Generic[R]):
    """Requests get equal shares of tokens, so an image takes many steps for each of a video's, and neither starves."""

    def __init__(self) -> None:
        self.max_tokens = DEFAULT_MAX_TOKENS  # in a batch. A larger step runs alone, and 0 turns batching off.
        self.accounts: dict[R, Account] = {}
        # The least `served_tokens` in the last batch, before its step and after. Nobody gets credit for earlier time.
        self._last_start = 0
        self._last_end = 0

    def admit(self, waiting: Mapping[C, float], running: Iterable[float]) -> list[C]:
        """The submitted calls that may start, by their tokens. A large one that waits does not hold small ones up."""
        places = {"small": MAX_SMALL_CALLS, "large": 1}
        for tokens in running:
            places[self._size_of(tokens)] -= 1
        admitted = []
        for call, tokens in waiting.items():
            if places[self._size_of(tokens)] > 0:
                places[self._size_of(tokens)] -= 1
                admitted.append(call)
        return admitted

    def _size_of(self, tokens: float) -> str:
        return "small" if tokens <= (self.max_tokens or DEFAULT_MAX_TOKENS) else "large"

    def add(self, request: R) -> None:
        self.accounts[request] = Account(self._last_end)  # So time moves on even if every batch has a newcomer.

    def queue(self, request: R, tokens: int, batch_key: Hashable) -> None:
        """Queues the request's next step, unless its caller has withdrawn it."""
        if account := self.accounts.get(request):
            account.served_tokens = max(account.served_tokens, self._last_start)
            account.tokens, account.batch_key = tokens, batch_key
            account.is_queued = True

    def schedule(self) -> list[R]:
        """The request that was served least, and then those that can and should go with it. This changes nothing."""
        queued = [(request, account) for request, account in self.accounts.copy().items() if account.is_queued]
        if not queued:
            return []
        (first_request, first), *others = sorted(queued, key=lambda pair: pair[1].served_tokens)
        batch = [first_request]
        if first.batch_key is None or first.runs_alone or not self.max_tokens:
            return batch

        room = self.max_tokens - first.tokens
        for request, account in others:
            fits = account.batch_key == first.batch_key and not account.runs_alone and account.tokens <= room
            is_due = account.served_tokens <= first.served_tokens + first.tokens
            if fits and (is_due or account.tokens <= _SMALL_STEP_TOKENS):
                batch.append(request)
                room -= account.tokens
        return batch

    def finish(self, batch: Sequence[R]) -> None:
        accounts = self._accounts_of(batch)
        self._last_start = min((account.served_tokens for account in accounts), default=self._last_start)
        for account in accounts:
            account.served_tokens += account.tokens
            account.is_queued = False
        self._last_end = min((account.served_tokens for account in accounts), default=self._last_end)

    def unqueue(self, requests: Sequence[R]) -> None:
        for account in self._accounts_of(requests):
            account.is_queued = False

    def retry_alone(self, batch: Sequence[R]) -> bool:
        """One request may be at fault, or all together may need too much memory. False if it was alone already."""
        for account in self._accounts_of(batch):
            account.runs_alone = True
        return len(batch) > 1

    def _accounts_of(self, batch: Sequence[R]) -> list[Account]:
        return [account for request in batch if (account := self.accounts.get(request))]
