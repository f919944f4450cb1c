"""The variables that every rank gets: torchrun's and Kubetorch's."""

from __future__ import annotations

from relit.frameworks.registry import framework_of
from relit.spec.place import Place
from relit.spec.spec import Spec


def rank_environment(place: Place, spec: Spec) -> dict[str, str]:
    alone = spec.layout.framework is None
    worker = 0 if alone else place.worker
    variables: dict[str, object] = {
        "RANK": place.rank,
        "WORLD_SIZE": place.world_size,
        "LOCAL_RANK": place.local_rank,
        "LOCAL_WORLD_SIZE": place.num_proc,
        "NODE_RANK": worker,
        "GROUP_RANK": worker,
        "GROUP_WORLD_SIZE": place.world_size // place.num_proc,
        "ROLE_NAME": "default",
        "ROLE_RANK": place.rank,
        "ROLE_WORLD_SIZE": place.world_size,
        "MASTER_ADDR": place.address if alone else place.addresses[0],
        "MASTER_PORT": spec.layout.port or place.ports[place.worker if alone else 0],
        "TORCHELASTIC_RUN_ID": place.gang,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "CUDA_VISIBLE_DEVICES": ",".join(place.gpus),
        "HOSTNAME": place.worker_name,
        "POD_NAME": place.worker_name,
        "POD_IP": place.address,
        "POD_IPS": ",".join(place.addresses),
        "KT_SERVICE_NAME": place.gang,
        **framework_of(spec.layout).environment(place, spec),
    }
    return {name: str(value) for name, value in variables.items()}
