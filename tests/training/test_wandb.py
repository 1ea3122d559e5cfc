"""The real client, offline or against a stand-in on loopback. Nothing here may reach any other address."""

import base64
import hashlib
import json
import os
import re
import subprocess
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import wandb
from wandb.util import get_core_path

from equidyn import MeasurementError, load_runs
from equidyn.cli import main
from equidyn.config.compose import resolve_config
from equidyn.runs import RunFolder

from .parts import build_mirror

STEP = "trainer/global_step"
KEY = "0" * 40
CHECKPOINT = Path(__file__).parents[1] / "released" / "format_1" / "checkpoints" / "last.ckpt"
CHEAP = ("callbacks=none", "callbacks.gradient_noise.enabled=true")


class StandIn(BaseHTTPRequestHandler):
    """Answers what wandb 0.32 asks in order to log in, start a run and download `team/project/model-id:v3`.

    The shapes are those of `wandb/sdk/artifacts/_generated`. It refuses all else.
    """

    def do_POST(self):
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.is_down or self.path != "/graphql":
            return  # which hangs up
        request = json.loads(request)
        data = self.answer(
            re.search(r"(?:query|mutation) (\w+)", request["query"])[1], request.get("variables")
        )
        self.send(json.dumps({"data": data} if data else {"errors": [{"message": "refused"}]}).encode(), data)

    def do_GET(self):
        content = self.server.checkpoint
        digest = base64.b64encode(hashlib.md5(content).digest()).decode()
        manifest = {"version": 1, "storagePolicy": "wandb-storage-policy-v1", "storagePolicyConfig": {}}
        manifest["contents"] = {"model.ckpt": {"digest": digest, "size": len(content)}}
        self.send(json.dumps(manifest).encode() if self.path == "/manifest" else content)

    def answer(self, operation, variables):
        url = os.environ["WANDB_BASE_URL"]
        project = {"id": "p", "internalId": "p", "name": "project", "entity": {"name": "team"}}
        collection = {"__typename": "ArtifactSequence", "name": "model-id", "project": project}
        shared = {"id": "a", "versionIndex": 3, "createdAt": "2025-01-01T00:00:00"}
        artifact = shared | dict.fromkeys(
            ("description", "metadata", "historyStep", "commitHash", "updatedAt")
        )
        artifact |= {"artifactSequence": collection, "artifactType": {"name": "model"}, "state": "COMMITTED"}
        artifact |= {"ttlDurationSeconds": -1, "ttlIsInherited": False, "tags": []}
        artifact |= {"size": len(self.server.checkpoint), "digest": "0", "fileCount": 1}
        membership = shared | {"aliases": [], "artifactCollection": collection, "artifact": artifact}
        is_known = (variables or {}).get("name") in ("model-id:v3", "model-id:best")
        files = {
            "pageInfo": {"endCursor": None, "hasNextPage": False},
            "edges": [{"node": {"name": "model.ckpt", "directUrl": f"{url}/file"}}],
        }
        bucket = {"id": "r", "name": (variables or {}).get("name"), "project": project}
        if operation in self.server.refused:
            return None
        return {
            "Viewer": {"viewer": {"id": "u", "entity": "team", "username": "user"}},
            "ServerFeaturesQuery": {"serverInfo": {"features": []}},
            "RunResumeStatus": {"model": None},
            "UpsertBucket": {"upsertBucket": {"bucket": bucket}},
            "GetDefaultEntity": {"viewer": {"id": "u", "entity": "team"}},
            "ArtifactMembershipByName": {
                "project": {"artifactCollectionMembership": membership if is_known else None}
            },
            "FetchArtifactManifest": {
                "artifact": {"currentManifest": {"file": {"directUrl": f"{url}/manifest"}}}
            },
            "GetArtifactMembershipFileUrls": {
                "project": {"artifactCollection": collection | {"artifactMembership": {"files": files}}}
            },
        }.get(operation)

    def send(self, body, accepted=True):
        self.send_response(200 if accepted else 403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), StandIn)
    server.checkpoint, server.is_down, server.refused = CHECKPOINT.read_bytes(), False, ()
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    settings = {"BASE_URL": url, "ERROR_REPORTING": "false", "HTTP_TIMEOUT": "20", "CONSOLE": "off"}
    # The client's system monitor may ask a cloud's metadata service, so it is off.
    settings |= dict.fromkeys(("_DISABLE_STATS", "_DISABLE_META", "_DISABLE_MACHINE_INFO"), "true")
    for name, value in (settings | {"_STATS_COREWEAVE_METADATA_BASE_URL": url}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "wandb.sdk.lib.wbauth.prompt.prompt_and_save_api_key", lambda **_: pytest.fail("asked")
    )
    yield server
    wandb.teardown()
    server.shutdown()
    server.server_close()


def attempts(folder):
    """For each attempt at the run, what the client wrote, by the kind of record."""
    found = []
    for file in sorted(folder.glob("wandb/*run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        # What `wandb leet inspect --json` runs, without a second Python.
        command = [
            get_core_path(),
            "leet",
            "inspect",
            "--no-observability",
            "--json",
            "--run-file",
            file,
            file.parents[1],
        ]
        found.append(defaultdict(list))
        for record in map(json.loads, subprocess.check_output(command, text=True).splitlines()):
            found[-1][record["type"]].append(record.get(record["type"]))
    return found


def history(attempt, metric):
    return [(row["item"][STEP], row["item"][metric]) for row in attempt["history"] if metric in row["item"]]


def attempt_at(folder, rows, status, **settings):
    """Mirror `{step: sharpness}` as a run would."""
    settings = resolve_config(["logger=wandb"])["logger"] | {"figures": False} | settings
    mirror = build_mirror(settings, folder.path)
    mirror.open({})
    for step, value in rows.items():
        mirror.log_metrics({"sharpness/worst": value}, step)
    folder.record(status=status)
    mirror.close(succeeded=status == "finished")


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path / "run", {"model": {"name": "cnn"}}, {})


def test_without_a_key_each_run_of_a_process_is_mirrored_offline_a_diverged_one_too(
    run, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_RUN_ID", "shared")
    common = "logger=wandb", "logger.figures=false", "sweep=grid", "callbacks=none"
    with pytest.raises(MeasurementError, match="diverged"):
        run(*common, "optimizer.lr=1e30", f"run_dir={tmp_path / 'bad'}")
    good = run(
        *common, "callbacks.hessian.enabled=true", "callbacks.hessian.k=2", "checkpoint_every_n_steps=4"
    )
    assert capsys.readouterr().err.count("No W&B key was found, so W&B logs offline") == 2

    (first,), (second,) = attempts(tmp_path / "bad"), attempts(good)
    assert [attempt["exit"][0]["exit_code"] for attempt in (first, second)] == [1, 0]
    assert {"status": "failed", "diverged": True} in [record["update"] for record in first["summary"]]
    started = second["run"][0]
    assert first["run"][0]["run_id"] != started["run_id"]
    assert first["run"][0]["run_group"] == started["run_group"] == "grid"
    assert started["config"]["update"]["callbacks.hessian.k"] == 2

    assert [record["step_metric"] for record in second["metric"] if record.get("glob_name") == "*"] == [STEP]
    for metric, rows in load_runs(good).groupby("metric"):
        assert history(second, metric) == list(zip(rows["step"], rows["value"], strict=True))
    spectra = history(second, "hessian/spectrum.bins")
    assert [(step, edges[-1]) for step, edges in spectra] == history(second, "hessian/eig_1")

    assert {artifact["name"] for artifact in second["artifact"]} == {f"model-{started['run_id']}"}
    steps = {}
    for artifact in second["artifact"]:
        (entry,) = artifact["manifest"]["contents"]
        steps |= dict.fromkeys(artifact["aliases"], torch.load(entry["local_path"])["global_step"])
    saved = {file.stem: torch.load(file)["global_step"] for file in good.glob("checkpoints/*.ckpt")}
    assert steps == saved | {"latest": 6} and not first["artifact"]


def test_a_resumed_run_keeps_its_id_and_its_earlier_steps_are_not_dropped(folder):
    folder.append(0, 0, {"sharpness/worst": 5.0})  # from before the logger was turned on
    attempt_at(folder, {10: 4.0, 20: 3.0, 15: 3.5}, "interrupted", offline=True)
    attempt_at(folder, {20: 3.0, 30: 2.0}, "finished", offline=True, figures=True)
    first, second = attempts(folder.path)
    assert first["run"][0]["run_id"] == second["run"][0]["run_id"] and second["run"][0]["resume"]
    assert history(first, "sharpness/worst") == [(0, 5), (10, 4), (20, 3), (15, 3.5)]
    assert history(second, "sharpness/worst") == [(20, 3), (30, 2)]
    assert "preempting" in first and "preempting" not in second
    ((_, image),) = history(second, "figures/sharpness.path")
    assert next(folder.path.glob(f"wandb/offline-run-*/files/{image}")).read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("refused", ["everything", "Viewer", "UpsertBucket"])
def test_a_server_that_is_down_or_refuses_leaves_the_run_offline(
    folder, server, refused, monkeypatch, capsys
):
    server.is_down, server.refused = refused == "everything", [refused]
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "1" if server.is_down else "20")
    attempt_at(folder, {3: 1.0}, "finished")
    assert re.search("cannot be reached or refuses.* so W&B logs offline", capsys.readouterr().err)
    assert history(attempts(folder.path)[-1], "sharpness/worst") == [(3, 1)]


def test_a_server_that_stops_answering_holds_the_run_up_only_for_the_timeout(folder, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    attempt_at(folder, {3: 1.0}, "finished", timeout=5)  # the stand-in starts runs, but takes no rows
    assert "logs offline" not in capsys.readouterr().err
    (attempt,) = attempts(folder.path)
    assert history(attempt, "sharpness/worst") == [(3, 1)]


def test_an_artifact_is_measured_into_a_new_run_and_runs_no_foreign_code(
    server, tmp_path, data_dir, monkeypatch, capsys
):
    def measure(name, *more):
        return main(["measure", f"ckpt_path=team/project/{name}", f"data_dir={data_dir}", *CHEAP, *more])

    assert measure("model-id:v3") == 2 and "needs a key" in capsys.readouterr().err
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    assert measure("model-id:v9") == 2 and "not found" in capsys.readouterr().err
    assert measure("model-id:best", "batch_size=1") == 0
    assert measure("model-id:v3", "run_dir=named") == 0
    (record,) = tmp_path.glob("runs/*/measurements/1.json")
    assert json.loads(record.read_text())["checkpoints"] == {"6": "team/project/model-id:v3"}
    found, recorded = (
        load_runs(path).query("metric == 'noise/trace' and step == 6")["value"].item()
        for path in ("named", CHECKPOINT.parents[1])
    )
    assert found == pytest.approx(recorded, rel=1e-2)  # the smoke's last digits depend on the processor

    (tmp_path / "planted.py").write_text("open('ran', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    content = torch.load(CHECKPOINT)
    content["config"]["trust"], content["config"]["data"]["_target_"] = True, "planted.load"
    torch.save(content, tmp_path / "foreign.ckpt")
    foreign = (tmp_path / "foreign.ckpt").read_bytes()
    for server.checkpoint, message in (
        (foreign, "add trust=true"),
        (foreign[:999], "model-id:v3 is damaged"),
    ):
        assert measure("model-id:v3") == 2 and message in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()
