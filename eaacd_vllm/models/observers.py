"""Builds a server's observers, in either process."""

import functools
from pkgutil import resolve_name

from vllm.config import VllmConfig

from eaacd_vllm.messages import observers_files
from eaacd_vllm.models import checkpoint_name
from eaacd_vllm.models.identity import weights_fingerprint
from eaacd_vllm.observers.base import Observer, ObserverSetup
from eaacd_vllm.options import ServerOptions


def offered_observers(config: VllmConfig, server: ServerOptions) -> dict[str, Observer]:
    model = config.model_config
    setup = ObserverSetup(
        server,
        observers_files(config.additional_config),
        checkpoint_name(model),
        model.served_model_name,
        model.get_total_num_hidden_layers(),
        model.get_hidden_size(),
        functools.partial(weights_fingerprint, model),
    )
    return {d.name: resolve_name(d.implementation)(d.name, setup) for d in server.observers}
