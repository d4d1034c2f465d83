"""A real `scoreline serve` process, and an HTTP client for it."""

import re
import socket
from contextlib import contextmanager

import httpx

from tests.cluster import Cluster

POSITIVE_TEXT = "I love it, the best kettle I have owned."
NEGATIVE_TEXT = "Terrible. It broke in a week, a waste of money."


class ApiClient(httpx.Client):
    def __init__(self, cluster: Cluster, *arguments, processes=1, **environment):
        self.cluster = cluster
        process_arguments = ["--processes", processes] if processes else []
        self.process = cluster.start_cli("serve", "--port", 0, *process_arguments, *arguments, **environment)
        self.url = re.search(r"Serving on (\S+)", self.process.wait_for_log("Serving on").log)[1]
        super().__init__(base_url=self.url, timeout=60, trust_env=False)

    def request_json(self, method, path, expected_status=200, **request):
        response = self.request(method, path, **request)
        assert response.status_code == expected_status, response.text
        return response.json()

    def submit_job(self, reviews, **options):
        return self.request_json("POST", "/v1/jobs", 202, json={"reviews": reviews, **options})["id"]

    def request_error(self, expected_status, path="/v1/jobs", method="POST", **request):
        return self.request_json(method, path, expected_status, **request)["detail"]

    def iterate_result_pages(self, job_id, **parameters):
        page = self.request_json("GET", f"/v1/jobs/{job_id}/results", params={"wait": 30, **parameters})
        yield page["results"]
        while page["next"]:
            page = self.request_json("GET", page["next"])
            yield page["results"]

    def fetch_results(self, job_id, *fields):
        return [
            tuple(result[field] for field in fields) for page in self.iterate_result_pages(job_id) for result in page
        ]

    @contextmanager
    def send_request_head(self, request_line, *headers):
        """Send only the request line and `headers`, and yield the open socket."""
        with socket.create_connection((self.base_url.host, self.base_url.port), timeout=10) as connection:
            connection.sendall("\r\n".join([f"{request_line} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode())
            yield connection


def read_status_code(connection):
    return int(connection.recv(65_536).split()[1])
