import pytest
from s3 import Server


@pytest.fixture(scope="session", autouse=True)
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        server = Server(tmp_path_factory.mktemp("s3"))
        for name, value in server.variables.items():
            patch.setenv(name, value)
        yield server
        server.kill()
