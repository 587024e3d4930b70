"""What the tests do inside the workers of an engine on two hosts, as its `worker_extension_cls`."""

from kvlift.client import nonblocking
from tests.real_vllm import inside


class OnHosts(inside.Inside):
    """The server's /collective_rpc passes every argument as text."""

    def zero_host(self, host):
        if self.parallel_config.node_rank == int(host):
            self.zero_store()

    def evict(self, host, number):
        """Take the chunk that was saved as the `number`th out of all of one host's tiers."""
        if self.parallel_config.node_rank == int(host):
            with inside.connector_worker().runner.worker._session.use() as client:
                client.discard(self.stored_keys()[int(number)])
                client.gauges()

    def retrain(self, host):
        if self.parallel_config.node_rank == int(host):
            self.scale_first_norm(1.5, self.rank)

    def record_steps(self):
        """From now on, note which steps bring a lookup for another host, and which a load."""
        worker = inside.connector_worker()
        begin_step = worker.begin_step
        self._steps = []
        # A store that shares a busy core may need longer than it is waited for, here as on one host.
        nonblocking.SPIN_SECONDS = 0.5

        def record(step):
            relayed = [message for host in step.to_hosts.values() for message in host.relayed.values()]
            names = [type(request).__name__ for message in relayed for request in message.requests.values()]
            self._steps.append("lookup" if "LookupRequest" in names else "load" if step.jobs.loads else "")
            begin_step(step)

        worker.begin_step = record

    def steps_from_lookup_to_load(self):
        return self._steps.index("load") - self._steps.index("lookup")
