"""What only a remote worker has: a description of its host, and its own copy of the weights."""

from dataclasses import dataclass, replace

from numoe.errors import InputError
from numoe.plan import Plan
from numoe.plan_proto import worker_from_proto
from numoe.v1 import worker_pb2 as pb
from numoe_worker.server.store import Store


@dataclass(frozen=True)
class RemoteHost:
    description: pb.Host
    store: Store

    def adapt(self, plan: Plan, worker: int, manifest: pb.Manifest) -> Plan:
        """Returns the plan as this worker runs it.

        The worker chooses its own threads, and reads no path that a plan names. A draft model stays on the first host.
        """
        path = self.store.verified_path(manifest)
        planned = plan.workers[worker]
        addresses = [each.address for each in plan.workers]
        if not planned.address or addresses.count(planned.address) > 1:
            raise InputError("The plan puts other workers on this one's host.")

        if plan.models[0].changes.adapters:
            raise InputError("A remote worker takes no adapters.")

        own = worker_from_proto(self.description.worker)
        workers = list(plan.workers)
        workers[worker] = replace(own, name=planned.name, address=planned.address, isa=own.isa or planned.isa)
        model = replace(plan.models[0], path=str(path))
        if model.buffer == "host":
            model = replace(model, buffer="packed")  # This host has no GPU to stream the weights to.
        return Plan(plan.epoch, tuple(workers), (model,), plan.encoder)
