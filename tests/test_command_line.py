"""Whatever the terminal, the paths or the disk are like, a command ends with its result or one message."""

import io
import os
import resource
import shutil
import sys
from pathlib import Path

import pytest
import toy

import privorl
from privorl.cli import main

RELEASE = Path(__file__).parent / "released/release-1"
SYNTHESIZE = "synthesize data.npz --level transition --eps 10 --config tiny.toml --steps 2 --size 20"


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Gives the exit status and both streams, which are strict cp1252, as when Windows redirects them."""
    monkeypatch.chdir(tmp_path)
    toy.write_npz(tmp_path / "data.npz", toy.walks(200))
    toy.write_config(tmp_path / "tiny.toml")
    Path("table.csv").write_text("patient,pulse,dose\n1,70,0\n1,72,1\n2,90,1\n")

    def run(line):
        streams = [io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True) for _ in range(2)]
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            patch.setattr(sys, "argv", ["privorl", *line.split()])
            patch.setattr(sys, "stdout", streams[0])
            patch.setattr(sys, "stderr", streams[1])
            main()
        return ended.value.code, *(stream.buffer.getvalue().decode() for stream in streams)

    return run


@pytest.mark.parametrize("line", ["synthesize --help", "budget", f"verify {RELEASE}"])
def test_output_is_utf_8_whatever_the_code_page(command, line):
    status, out, _ = command(line)
    assert status == 0 and "ε" in out


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("level", ["transition", "trajectory"])
def test_every_command_takes_names_that_are_not_utf_8(command, level):
    odd = os.fsdecode(b"caf\xe9")
    Path(odd).mkdir()
    os.chdir(odd)
    shutil.copy("../tiny.toml", f"{odd}.toml")
    shutil.copy("../data.npz", f"{odd}.npz")
    toy.write_npz(Path(f"{odd}-public.npz"), toy.walks(30, 1))
    for line in (
        f"budget {odd}.db --limit-eps 10",
        f"inspect {odd}.npz",
        f"synthesize {odd}.npz --level {level} --eps 10 --config {odd}.toml --steps 2 --size 20 "
        f"--public {odd}-public.npz --ledger {odd}.db --out {odd}",
        f"budget {odd}.db",
        f"sample {odd} --size 20 --out {odd}2 --json",
        f"evaluate {odd}2 --agent bc --seeds 1 --updates 2",
        f"publish {odd} --to {odd}3 --yes",
        f"verify {odd}3",
    ):
        status, _, errors = command(line)
        assert status == 0, errors
    assert privorl.verify(odd).label.public_data == ("caf?-public.npz",)


@pytest.mark.parametrize("path", ["~nobody9/x", "loop/x"])
@pytest.mark.parametrize(
    "line",
    [
        SYNTHESIZE + " --ledger {}",
        SYNTHESIZE + " --public {}",
        SYNTHESIZE + " --schema {}",
        SYNTHESIZE + " --config {}",
        "synthesize {} --level transition --eps 1",
        "inspect {}",
        "init {}.csv",
        "budget {}",
        "verify {}",
        "evaluate {}",
        "sample {} --size 1 --out new",
        "publish {} --to new",
    ],
)
def test_a_path_that_leads_nowhere_gets_one_message(command, line, path):
    Path("loop").symlink_to("loop")
    status, _, errors = command(line.format(path))
    assert status == 2 and errors.startswith("Error: ") and errors.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize("delta", ["1e-320", "0", "nan", "1"])
def test_a_delta_out_of_range_gets_one_message(command, delta):
    status, _, errors = command(f"{SYNTHESIZE} --delta {delta}")
    assert status == 2 and errors.startswith("Error: --delta")


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b"\xff" * 99, b"[" * 9999], ids=range(5))
@pytest.mark.parametrize("name", ["privacy.json", "model.json", "model.safetensors"])
def test_sampling_a_damaged_release_gets_one_message(command, name, content):
    (shutil.copytree(RELEASE, Path("copy")) / name).write_bytes(content)
    status, _, errors = command("sample copy --size 1 --out new")
    assert status == 1 and "does not verify" in errors and not Path("new").exists()


def test_a_full_disk_leaves_no_schema_in_the_way_of_the_next_init(command):
    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), set(Path().iterdir())
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        status, _, errors = command("init table.csv")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and errors.startswith("Error: ") and set(Path().iterdir()) == before
    assert command("init table.csv")[0] == 0 and "pulse" in Path("table.toml").read_text()
    assert "never overwrites" in command("init table.csv")[2]
