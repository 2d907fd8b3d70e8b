"""A client of the admin port."""

import socket
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families


class Admin:
    def __init__(self, server):
        self.server = server
        self.port = server.wait_for("admin port open")["port"]

    def get(self, path, method="GET", **headers):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=20)
        try:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def metrics(self):
        """Each sample, by its name and then its labels' values."""
        status, text = self.get("/metrics")
        assert status == 200
        return {
            " ".join([sample.name.removeprefix("pipeflow_"), *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }

    def dial(self):
        return socket.create_connection(("127.0.0.1", self.server.port), timeout=20)

    def echo(self, count):
        for _ in range(count):
            with self.dial() as client:
                client.sendall(b"a\n")
                client.shutdown(socket.SHUT_WR)
                assert client.makefile("rb").read() == b"A\n"
