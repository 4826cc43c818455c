"""Networks and checkpoint reading. Modules hold weights, never the state of a request. This package is internal."""

from omni_models.runtime.import_noise import silence_torchao_import

silence_torchao_import()
