"""What an operator sees of a server: its metrics and its log."""

import json
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from servers import PATIENCE_SECONDS, wait_until


class Scrape:
    def __init__(self, server, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        request = urllib.request.Request(f"http://{server.http_address}/metrics", headers=headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=PATIENCE_SECONDS) as response:
            self.text = response.read().decode()
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series `tensord_NAME` that have these labels."""
        named = [sample for sample in self.samples if sample.name == f"tensord_{name}"]
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


def events(server, **fields):
    """The whole lines of a JSON log that have these fields."""
    lines = map(json.loads, server.log.split("\n")[:-1])
    return [line for line in lines if fields.items() <= line.items()]


def event(server, **fields):
    """Waits for the first of them, since a thread of its own writes the log."""
    wait_until(lambda: events(server, **fields))
    return events(server, **fields)[0]
