"""Drops what importing torchao logs, which diffusers does whenever it is installed.

The lines are about compiled extensions and pickled tensors, and we use neither.
"""

import logging

_NOISE = {  # by logger, a part of the message
    "torchao": "Failed to load",
    "torch.utils._pytree": "is an Enum subclass and is now natively supported",
    "diffusers.quantizers.torchao.torchao_quantizer": "Unable to import `torchao` Tensor objects",
}


def _is_not_noise(record: logging.LogRecord) -> bool:
    return _NOISE[record.name] not in record.getMessage()


def silence_torchao_import() -> None:
    for name in _NOISE:
        logging.getLogger(name).addFilter(_is_not_noise)
