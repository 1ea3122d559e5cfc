import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest


class _Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, target):
        target.write(source.read(100) if "cut" in self.path else source.read())


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A loopback server's URL, and its folder. Replies from a folder named "cut" break off."""
    folder = tmp_path / "served"
    folder.mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", folder
        server.shutdown()


@pytest.fixture(scope="session")
def assert_no_leak():
    """Check that no frame, known by its values, is a target in two splits."""

    def assert_no_leak(splits):
        sets = [splits.train, splits.val, splits.test, *splits.more_tests.values()]
        targets = []
        for examples in sets:
            # A label stands for its input, and a forecast has several frames.
            frames = [[x] if y.ndim == 0 else y if y.ndim > x.ndim else [y] for x, y in examples]
            targets.append({frame.numpy().tobytes() for some in frames for frame in some})
        assert all(targets)
        assert len(set().union(*targets)) == sum(map(len, targets))

    return assert_no_leak
