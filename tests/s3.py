"""A real S3 server, SeaweedFS, with made-up keys."""

import json
import subprocess

from support import ROOT, free_port, start, wait_until, write

WEED = ROOT / "build/seaweedfs/bin/weed"
RIGHTS = {"owner": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"]}
# The server may fail its first uploads of several chunks, which race to open one of its inner connections.
READY = """
import s3fs
fs = s3fs.S3FileSystem()
fs.makedirs("bucket", exist_ok=True)
fs.pipe({f"bucket/ready-{at}": bytes(2**25) for at in range(2)})
"""


def variables(endpoint, key="owner"):
    """The client asks nobody else for keys, and does not try for long."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
    }


class Server:
    """It has a bucket named `bucket`. `start` starts a process on the host that is to run it."""

    def __init__(self, folder, address="127.0.0.1", start=start):
        assert WEED.exists(), "There is no S3 server. `make test-stores` installs it."
        users = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": "made-up"}], "actions": rights}
            for key, rights in RIGHTS.items()
        ]
        config, free = write(folder / "s3.json", json.dumps({"identities": users})), set()
        while len(free) < 8:
            free.add(free_port())
        services = [f"{each}.port{kind}" for each in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = dict(zip(services, free, strict=True))
        options = {"ip": address, "dir": folder, "s3": "true", "s3.config": config, "s3.port.iceberg": 0, **ports}
        options |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 200, "volume.max": 99}
        options |= {f"{each}.localSocket": f"{each}.sock" for each in ("filer", "s3")}
        self._words = [WEED, "server", *(f"-{name}={value}" for name, value in options.items())]
        self._folder, self._start, self.port = folder, start, ports["s3.port"]
        self.variables = variables(f"http://{address}:{self.port}")
        self.start()

    def start(self):
        with (self._folder / "log").open("a") as log:
            self.process = self._start(*self._words, cwd=self._folder, stdout=log, stderr=subprocess.STDOUT)
        wait_until(self._is_ready, 120)

    def _is_ready(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()
        probe = self._start("python", "-c", READY, env=self.variables)
        probe.communicate()
        return probe.returncode == 0

    def kill(self):
        self.process.kill()
        self.process.wait()
