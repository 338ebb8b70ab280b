"""The Ray deployments, their placement and their autoscaling."""

from typing import Any

from ray import serve
from ray.serve.config import AutoscalingContext

from stoker.fleet.ingress import Ingress
from stoker.fleet.replica import INGRESS, LOAD_METRIC, Replica
from stoker.fleet.settings import Settings

_HEAD_NODE = {"node:__internal_head__": 0.001}
_UNLIMITED = 1_000_000  # Stoker applies its own limit, with an error in the client's dialect


def bind(settings: Settings) -> serve.Application:
    threads = settings.options.threads
    # Without a thread count, an engine uses every core of its node.
    replica: dict[str, Any] = {"ray_actor_options": {"num_cpus": threads or 1}}
    replica |= {} if threads else {"max_replicas_per_node": 1}
    if (settings.max_replicas or 0) > settings.replicas:
        replica["autoscaling_config"] = {
            "min_replicas": settings.replicas,
            "max_replicas": settings.max_replicas,
            "target_ongoing_requests": settings.options.max_running / 2,
            "policy": {"policy_function": f"{__name__}:{replicas_for_load.__name__}"},
        }
    else:
        replica["num_replicas"] = settings.replicas
    engines = serve.deployment(Replica, name="Engine", health_check_period_s=2, **replica)
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name=INGRESS,
        ray_actor_options={"num_cpus": 0, "resources": _HEAD_NODE},  # sessions are on its node's disk
        max_ongoing_requests=_UNLIMITED,
        logging_config={"enable_access_log": False},
    )
    application: serve.Application = ingress.bind(settings, engines.bind(settings))
    return application


def replicas_for_load(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Applies Ray's default policy to the engines' request counts, since requests bypass Ray's handles."""
    loads = (context.aggregated_metrics or {}).get(LOAD_METRIC)
    if not loads or context.config is None:
        return context.target_num_replicas, {}
    return sum(loads.values()) / context.config.get_target_ongoing_requests(), {}
