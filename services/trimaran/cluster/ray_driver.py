"""The calls that the Ray launcher makes to Ray. All of them block."""

import logging
from concurrent.futures import Future
from typing import Any, TypeAlias, cast

import ray
from ray.job_config import JobConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trimaran.cluster.ray_actor import WorkerActor

Actor: TypeAlias = Any  # Ray makes a handle's methods at run time


class RayDriver:
    def __init__(self, address: str) -> None:
        # It prints a paragraph for every actor that ends. The launcher reports exits itself.
        ray._private.worker.listen_error_messages = lambda *_, **__: None
        ray.init(
            address,
            namespace="trimaran",
            log_to_driver=False,
            logging_level=logging.ERROR,
            job_config=JobConfig(_client_job=True),  # or Ray puts our working directory on the actors' import path
        )
        self._node_id = ray.get_runtime_context().get_node_id()
        self._actor_class = ray.remote(WorkerActor)

    def create(self, name: str) -> Actor:
        return self._actor_class.options(
            name=name,
            lifetime="detached",
            num_cpus=0,
            max_restarts=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(self._node_id, soft=False),
        ).remote()

    def find(self, name: str) -> Actor | None:
        try:
            return ray.get_actor(name)
        except ValueError:
            return None

    def pid(self, actor: Actor) -> int:
        """0 until the actor's process is up."""
        return int(ray._private.state.actors(actor._actor_id.hex())["Pid"])

    def when_idle(self, actor: Actor) -> Future[Any]:
        """Done when the actor is up and runs no worker. Fails when the actor dies."""
        return cast(Future[Any], actor.__ray_ready__.remote().future())

    def run(self, actor: Actor, entry: str, spec_json: str, output_fifo: str) -> Future[Any]:
        """Fails when the actor dies, which is the only way that it ends."""
        return cast(Future[Any], actor.run.remote(entry, spec_json, output_fifo).future())

    def kill(self, name: str) -> None:
        if actor := self.find(name):
            ray.kill(actor)
