"""The real huggingface_hub client, and Minari's downloader, against a stand-in for the Hub on loopback."""

import base64
import hashlib
import json
import logging
import os
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import minari
import pytest
from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory
from minari.storage import get_dataset_path
from release_parts import make_release, tree

from privorl.data.about import About
from privorl.errors import InputError, PrivorlError
from privorl.release.hub_metadata import front_matter
from privorl.release.verify import verify
from privorl.run.ledger import charge
from privorl.run.publish import publish

TOKEN = "hf_standInOnly0123456789"
REPOSITORY = "clinic/sepsis"


class StandIn(ThreadingHTTPServer):
    """One data set repository, with Git LFS for the binary files."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.blobs, self.requests = {}, {}, []
        self.drop = None  # requests to a path with this in it lose their connection halfway
        self.before_commit = lambda: None
        # Part of a path, and the status and headers of the next replies there. No status loses the reply.
        self.faults = {}
        self.commits, self.waits = 0, []

    @property
    def head(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()

    def answer(self, path, body):
        api = f"/api/datasets/{REPOSITORY}"
        if path == "/api/repos/create":
            status = 409 if self.files else 200
            self.files.setdefault(".gitattributes", b"*.hdf5 filter=lfs")
            return status, {"url": f"{self.url}/datasets/{REPOSITORY}"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/datasets":
            return 200, [{"id": REPOSITORY}]
        if path == api or path.startswith(f"{api}/revision/"):
            return 200, {
                "id": REPOSITORY,
                "sha": self.head,
                "siblings": [{"rfilename": n} for n in self.files],
            }
        if path.startswith(f"{api}/tree/"):
            oids = {name: hashlib.sha1(data).hexdigest() for name, data in self.files.items()}
            return 200, [
                {"type": "file", "path": n, "size": len(self.files[n]), "oid": oids[n]} for n in oids
            ]
        if path == f"{api}/preupload/main":
            files = json.loads(body)["files"]
            modes = ["lfs" if f["path"].endswith(("hdf5", "safetensors")) else "regular" for f in files]
            pairs = zip(files, modes, strict=True)
            return 200, {"files": [f | {"uploadMode": mode, "shouldIgnore": False} for f, mode in pairs]}
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for item in objects:
                if item["oid"] not in self.blobs:
                    item["actions"] = {"upload": {"href": f"{self.url}/lfs/{item['oid']}"}}
            return 200, {"objects": objects}
        if path.startswith("/lfs/"):
            self.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if path == f"{api}/commit/main":
            self.before_commit()
            header, *files = (json.loads(line)["value"] for line in body.splitlines())
            if header.get("parentCommit", self.head) != self.head:
                return 412, {"error": "The branch has moved"}
            self.commits += 1
            for f in files:
                self.files[f["path"]] = self.blobs[f["oid"]] if "oid" in f else base64.b64decode(f["content"])
            return 200, {"commitOid": self.head, "commitUrl": f"{self.url}/datasets/{REPOSITORY}/commit/1"}
        if (
            path.startswith(f"/datasets/{REPOSITORY}/resolve/")
            and (name := path.split("/", 6)[6]) in self.files
        ):
            return 200, self.files[name]
        return 404, {"error": "Not found"}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        size, given = int(self.headers.get("Content-Length", 0)), self.headers.get("Authorization")
        if hub.drop and hub.drop in path:
            self.rfile.read(size // 2)
            return
        body = self.rfile.read(size)
        fault = next((left.pop(0) for part, left in hub.faults.items() if part in path and left), None)
        status, headers = fault or (None, {})
        if status:
            content = {"error": f"Not now, {given}"}
        elif given == f"Bearer {TOKEN}" or path.startswith("/lfs/"):
            status, content = hub.answer(path, body)
            if fault:
                return
        else:
            status, content = 401, {"error": f"Invalid credentials: {given}"}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", hub.head)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server, strays = StandIn(), []
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    # The client reads its environment on import, so its constants are set directly.
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_PROGRESS_BARS": True,
        "HF_HUB_OFFLINE": False,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_CACHE": str(tmp_path / "hf/cache"),
        "HF_TOKEN_PATH": str(tmp_path / "hf/token"),
    }.items():
        monkeypatch.setattr(constants, name, value)
    for name in [
        name for name in os.environ if name.lower().endswith("_proxy") or name.startswith(("HF_", "HUGGING"))
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("MINARI_REMOTE", "hf://clinic")
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", server.waits.append)  # between retries

    def only_the_stand_in(request):
        if not str(request.url).startswith(f"{server.url}/"):
            strays.append(request.url)
            raise AssertionError("a request was about to leave the test")

    def guarded_client():
        client = default_client_factory()
        client.event_hooks["request"].insert(0, only_the_stand_in)
        return client

    huggingface_hub.set_client_factory(guarded_client)
    yield server
    huggingface_hub.set_client_factory(default_client_factory)
    server.shutdown()
    thread.join()
    server.server_close()
    assert not strays


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_release(tmp_path_factory.mktemp("run")).parent


def test_minari_downloads_what_was_published_and_it_verifies(hub, run):
    result = publish(run, f"hf://{REPOSITORY}", yes=True)
    release = {f"synthetic-v0/{name}" for name in tree(run / "release")}
    assert set(hub.files) == {".gitattributes", "README.md", "namespace_metadata.json", *release}
    assert minari.load_dataset(result.dataset_id, download=True).total_steps == 16
    arrived = verify(get_dataset_path("sepsis/synthetic-v0"))
    assert (arrived.problems, arrived.label_sha256) == ([], result.label_sha256)

    before = dict(hub.files)
    with pytest.raises(InputError, match="already has files"):
        publish(run, f"hf://{REPOSITORY}/other-v1", yes=True)
    assert hub.files == before


def test_the_title_and_the_licence_reach_the_hubs_metadata(hub, tmp_path):
    about = About(title='Stays: "2024"\n---\ngated: true 🏥', license="CC-BY-4.0")
    publish(make_release(tmp_path, about=about), f"hf://{REPOSITORY}", yes=True)
    metadata = huggingface_hub.DatasetCard(hub.files["README.md"].decode()).data.to_dict()
    assert metadata.keys() == {"tags", "viewer", "pretty_name", "license"}
    assert (metadata["pretty_name"], metadata["license"]) == (" ".join(about.title.split()), "cc-by-4.0")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("CC BY-NC 4.0", ["cc-by-nc-4.0"]),
        ("CC0-1.0", ["cc0-1.0"]),
        ("ODbL-1.0", ["odbl"]),
        ("Clinic DUA: v2\nx: y", ["other", "clinic-dua-v2-x-y"]),
        ("1.0", ["other", "1.0"]),
        ("专有", ["other", "custom"]),
        ("https://example.org/terms", ["other", "https://example.org/terms", "custom"]),
        (" ", []),
    ],
)
def test_a_licence_becomes_one_that_the_hub_accepts(given, expected):
    metadata = huggingface_hub.DatasetCard(front_matter(About(license=given))).data.to_dict()
    assert [value for key, value in sorted(metadata.items()) if key not in ("tags", "viewer")] == expected


def test_transitions_arrive_as_in_a_folder_and_are_not_offered_to_minari(hub, tmp_path):
    release = make_release(tmp_path, "transition")
    assert publish(release, f"hf://{REPOSITORY}/steps-v3", yes=True).dataset_id is None
    publish(release, tmp_path / "folder", yes=True)
    assert all(
        hub.files[f"steps-v3/{name}"] == content for name, content in tree(tmp_path / "folder").items()
    )
    assert minari.list_remote_datasets() == {}


def test_the_hub_is_not_contacted_without_a_yes_a_token_and_a_good_name(hub, run, monkeypatch):
    with pytest.raises(InputError, match="not confirmed"):
        publish(run, f"hf://{REPOSITORY}", confirm=lambda text: False)
    for address in ("hf://clinic", "hf://clinic/v1.2", "hf://clinic/sepsis/../x-v0"):
        with pytest.raises(InputError, match="not a Hub address"):
            publish(run, address, yes=True)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match="no Hugging Face token"):
        publish(run, f"hf://{REPOSITORY}", yes=True)
    assert hub.requests == []


def test_a_rejected_token_is_explained_and_no_token_is_written(
    hub, run, tmp_path, monkeypatch, capfd, caplog
):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "huggingface_hub")
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}expired")
    with pytest.raises(InputError, match=r"refused the token.*401") as refusal:
        publish(run, f"hf://{REPOSITORY}", yes=True)
    assert hub.files == {}
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    result = publish(run, f"hf://{REPOSITORY}", yes=True)
    said = [*capfd.readouterr(), caplog.text, *traceback.format_exception(refusal.value), repr(result)]
    assert TOKEN not in repr([said, hub.files, tree(run), tree(tmp_path)])


@pytest.mark.parametrize("stage", ["/lfs/{weights}", "/commit/"])
def test_an_interrupted_upload_publishes_nothing_and_can_be_retried(hub, run, stage):
    weights = (run / "release/model.safetensors").read_bytes()
    hub.drop = stage.format(weights=hashlib.sha256(weights).hexdigest())
    with pytest.raises(PrivorlError, match="run the same command again") as failure:
        publish(run, f"hf://{REPOSITORY}", yes=True)
    assert failure.value.exit_status == 1
    assert list(hub.files) == [".gitattributes"]
    hub.drop = None
    publish(run, f"hf://{REPOSITORY}", yes=True)
    assert hub.files["synthetic-v0/model.safetensors"] == weights


def test_a_commit_by_someone_else_during_the_upload_is_not_overwritten(hub, run):
    hub.before_commit = lambda: hub.files.update({"README.md": b"theirs"})
    publish(run, f"hf://{REPOSITORY}", yes=True)
    assert (hub.files["README.md"], hub.commits) == (b"theirs", 1)


@pytest.mark.parametrize("stage", ["/repos/create", "/api/datasets/", "/validate-yaml", "/commit/"])
def test_a_busy_hub_is_tried_again_after_the_wait_that_it_asks_for(hub, run, stage, capfd):
    hub.faults[stage] = [(503, {}), (429, {"Retry-After": "40"}), (429, {"RateLimit": '"api";r=0;t=55'})]
    publish(run, f"hf://{REPOSITORY}", yes=True)
    assert (hub.commits, hub.waits) == (1, [2, 41, 56])
    assert TOKEN not in repr(capfd.readouterr())


@pytest.mark.parametrize(
    ("faults", "message", "waits"),
    [
        ([(502, {})] * 9, "HTTP 502.*same command again", [2, 4, 8, 16]),
        ([(429, {"Retry-After": "3600"})], "HTTP 429.*same command again", []),
        ([(403, {})], "HTTP 403.*storage limit.*token", []),
    ],
)
def test_a_lasting_failure_ends_with_its_cause(hub, run, faults, message, waits):
    hub.faults["/commit/"] = list(faults)
    with pytest.raises(PrivorlError, match=message):
        publish(run, f"hf://{REPOSITORY}", yes=True)
    assert (hub.commits, hub.waits) == (0, waits)


@pytest.mark.parametrize(
    ("stage", "status"),
    [("/commit/", 400), ("/validate-yaml", 400), ("/repos/create", 422), ("/commit/", 413)],
)
def test_a_refusal_shows_its_reason_and_is_not_tried_again(hub, run, stage, status):
    hub.faults[stage] = [(status, {})]
    with pytest.raises(InputError, match=rf"HTTP {status}: Not now, Bearer \[token\]") as refusal:
        publish(run, f"hf://{REPOSITORY}", yes=True)
    assert "command again" not in str(refusal.value) and (hub.commits, hub.waits) == (0, [])


def test_the_front_page_has_the_latest_total_unless_its_owner_rewrote_it(hub, run, tmp_path):
    def front_page(version):
        charge(
            None, run_id=f"r{version}", source="a", unit="trajectory", epsilon=2, delta=1e-6, description=""
        )
        release = make_release(tmp_path / str(version), run_id=f"r{version}")
        publish(release, f"hf://{REPOSITORY}/synthetic-v{version}", yes=True)
        return hub.files["README.md"].decode()

    assert "ε = 2, δ = 1e-06**, in 1 run." in front_page(0)
    hub.files["README.md"] = hub.files["README.md"].replace(b"viewer: false", b"viewer: true")
    page = front_page(1)
    assert "ε = 4, δ = 2e-06**, in 2 runs." in page and "viewer: true" in page and "synthetic-v0" not in page
    hub.files["README.md"] += b"Their words"
    assert front_page(2) == f"{page}Their words"


def test_a_commit_whose_reply_was_lost_is_recognised_now_and_later(hub, run):
    hub.faults["/commit/"] = [(None, {})]
    results = [publish(run, f"hf://{REPOSITORY}", yes=True) for _ in range(2)]
    arrived = hashlib.sha256(hub.files["synthetic-v0/privacy.json"]).hexdigest()
    assert hub.commits == 1 and {result.label_sha256 for result in results} == {arrived}


def test_a_readme_is_kept_and_other_files_are_not_joined(hub, run):
    hub.files.update({"README.md": b"---\nlicense: mit\n---\n", "theirs.csv": b"1"})
    with pytest.raises(InputError, match="already has files"):
        publish(run, f"hf://{REPOSITORY}", yes=True)
    del hub.files["theirs.csv"]
    publish(run, f"hf://{REPOSITORY}", yes=True)
    assert hub.files["README.md"] == b"---\nlicense: mit\n---\n" and "synthetic-v0/README.md" in hub.files


@pytest.mark.slow
def test_a_later_version_joins_the_first_and_never_replaces_it(hub, run, tmp_path):
    publish(run, f"hf://{REPOSITORY}", yes=True)
    index = json.loads(hub.files.pop("namespace_metadata.json")) | {"description": "theirs"}
    before, later = dict(hub.files), make_release(tmp_path, run_id="r2")
    hub.files["namespace_metadata.json"] = json.dumps(index).encode()
    with pytest.raises(InputError, match=f"never overwrites.*hf://{REPOSITORY}/synthetic-v1"):
        publish(later, f"hf://{REPOSITORY}", yes=True)
    publish(later, f"hf://{REPOSITORY}/synthetic-v1", yes=True)
    del before["README.md"]
    assert before.items() < hub.files.items()
    assert json.loads(hub.files["namespace_metadata.json"])["description"] == "theirs"
    assert sorted(minari.list_remote_datasets()) == ["sepsis/synthetic-v0", "sepsis/synthetic-v1"]
    minari.download_dataset("sepsis/synthetic-v1")
    assert verify(get_dataset_path("sepsis/synthetic-v1")).label.run_id == "r2"

    hub.files[".gitignore"] = b"*.hdf5"
    with pytest.raises(InputError, match="gitignore"):
        publish(later, f"hf://{REPOSITORY}/synthetic-v2", yes=True)
