"""The API server, over one connection that stays open, as a plugin's does."""

import http.client
import json
import os
import re
import ssl
from pathlib import Path
from typing import Any

import yaml

DRIVER = "gpu.nvidia.com"
NODE = "node-1"
GROUP = "/apis/resource.k8s.io/v1"
SLICES = f"{GROUP}/resourceslices"
CLAIMS = f"{GROUP}/namespaces/default/resourceclaims"
PODS = "/api/v1/namespaces/default/pods"

Object = dict[str, Any]


class Api:
    def __init__(self) -> None:
        config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
        server = config["clusters"][0]["cluster"]
        trust = ssl.create_default_context(cafile=server["certificate-authority"])
        self._token = config["users"][0]["user"]["token"]
        self._link = http.client.HTTPSConnection(server["server"].removeprefix("https://"), context=trust)

    def raw(
        self, verb: str, path: str, body: Object | None = None, accept: str = "application/json"
    ) -> bytes:
        kind = "application/merge-patch+json" if verb == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Accept": accept, "Content-Type": kind}
        try:
            self._link.request(verb, path, None if body is None else json.dumps(body), headers)
            reply = self._link.getresponse()
        except (ConnectionError, ssl.SSLEOFError):
            # The server hangs up on a connection that was idle for 90 s.
            self._link.close()
            self._link.request(verb, path, None if body is None else json.dumps(body), headers)
            reply = self._link.getresponse()
        content = reply.read()
        if reply.status >= 300:
            raise RuntimeError(f"{verb} {path}: {content.decode(errors='replace')}")
        return content

    def send(self, verb: str, path: str, body: Object | None = None) -> Object:
        answer: Object = json.loads(self.raw(verb, path, body))
        return answer

    def slices(self) -> list[Object]:
        """Those of the real node."""
        return list(self.send("GET", f"{SLICES}?fieldSelector=spec.nodeName={NODE}")["items"])

    def has_whole_pool(self) -> bool:
        pools = [item["spec"]["pool"] for item in self.slices()]
        return all(pool["resourceSliceCount"] == len(pools) for pool in pools)

    def devices(self, attribute: str, value: str) -> list[str]:
        devices = (device for item in self.slices() for device in item["spec"].get("devices", []))
        return sorted(own["name"] for own in devices if own["attributes"].get(attribute) == {"string": value})

    def whole_gpus(self) -> list[str]:
        return self.devices("type", "gpu")

    def allocate(
        self,
        device: str,
        node: str = NODE,
        result: Object | None = None,
        config: Object | None = None,
        pod: Object | None = None,
    ) -> Object:
        """Does the scheduler's part for a new claim, and returns what the kubelet would tell a plugin of it."""
        access = {key: value for key, value in (result or {}).items() if key == "adminAccess"}
        requests = [{"name": "gpu", "exactly": {"deviceClassName": DRIVER} | access}]
        claim = {"metadata": {"generateName": "bench-"}, "spec": {"devices": {"requests": requests}}}
        metadata = self.send("POST", CLAIMS, claim)["metadata"]
        results = [{"request": "gpu", "driver": DRIVER, "pool": node, "device": device} | (result or {})]
        configs = (
            [{"source": "FromClaim", "opaque": {"driver": DRIVER, "parameters": config}}] if config else []
        )
        # A claim that is reserved for nothing would be deallocated.
        user = {"apiGroup": "example.com", "resource": "benchmarks", "name": "bench", "uid": "bench"}
        if pod:
            user = {"resource": "pods", "name": pod["name"], "uid": pod["uid"]}
        status = {"allocation": {"devices": {"results": results, "config": configs}}, "reservedFor": [user]}
        self.send("PATCH", f"{CLAIMS}/{metadata['name']}/status", {"status": status})
        return {key: metadata[key] for key in ("namespace", "name", "uid")}

    def writes_so_far(self, *only: str) -> int:
        """Of the kinds that a plugin writes, by anyone. The kubelet's own reports of its Node are left out."""
        total, metrics = 0, self.raw("GET", "/metrics").decode()
        for labels, count in re.findall(r"\napiserver_request_total{(.*)} (\S+)", metrics):
            label = dict(re.findall(r'(\w+)="([^"]*)"', labels))
            is_ours = label["resource"] in ("resourceslices", "resourceclaims", "events") or (
                (label["resource"], label["subresource"]) == ("nodes", "")
            )
            is_write = label["verb"] not in ("GET", "LIST", "WATCH") and not label["dry_run"]
            if is_ours and is_write and (not only or label["resource"] in only):
                total += int(float(count))
        return total
