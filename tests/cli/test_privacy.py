"""Output keeps its permissions, and neither signals nor write errors leave or name temporary files."""

import errno
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import pyrojlcm as pj
from pyrojlcm import cli
from pyrojlcm.common import atomic_files

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes and signals")
FIT_COMMAND = "fit visits.csv -G 1 --include-data"


def list_files():
    return sorted(map(str, Path().rglob("*")))


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture(params=["unnamed", "named"])
def temporary_file_kind(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr(atomic_files, "_open_unnamed_file", lambda *_: None)


@pytest.fixture(autouse=True)
def skip_report_rendering(monkeypatch):
    monkeypatch.setattr("pyrojlcm.reporting.report._render_page", lambda *_: "<html>")


def test_overwriting_keeps_each_mode(run_cli, temporary_file_kind):
    commands = [FIT_COMMAND, "predict pyrojlcm-fit visits.csv --out risks.csv"]
    for command in commands:
        run_cli(command)
    paths = [*Path("pyrojlcm-fit").iterdir(), Path("risks.csv")]
    assert {get_mode(path) for path in paths} == {get_mode("visits.csv")}
    expected = {path: (0o600, 0o640, 0o400)[index % 3] for index, path in enumerate(paths)}
    expected[Path("pyrojlcm-fit")] = 0o700
    for path, mode in expected.items():
        path.chmod(mode)
    files_before = list_files()
    for command in commands:
        run_cli(f"{command} --overwrite")
    fit = pj.load("pyrojlcm-fit/model.pyrojlcm")
    fit.save("pyrojlcm-fit/model.pyrojlcm")
    fit.report("pyrojlcm-fit/report.html")
    assert {path: get_mode(path) for path in expected} == expected
    assert list_files() == files_before


def test_a_replacement_is_private_while_written_and_gets_a_new_timestamp(tmp_path, temporary_file_kind):
    (target := tmp_path / "table.csv").touch(0o640)
    os.utime(target, (0, 0))
    with atomic_files.write_atomically(target) as temporary_path:
        temporary_path.write_text("new")
        assert get_mode(temporary_path) == 0o600
    assert target.read_text() == "new" and target.stat().st_mtime > 0


@pytest.mark.parametrize("can_change_group", [True, False])
def test_group_access_never_passes_to_another_group(tmp_path, monkeypatch, can_change_group):
    (target := tmp_path / "table.csv").touch()
    target.chmod(0o640)
    try:
        os.chown(target, -1, group := target.stat().st_gid + 1)
    except OSError:
        pytest.skip("needs permission to change a file's group")
    if not can_change_group:
        monkeypatch.setattr(os, "chown", Mock(side_effect=PermissionError))
    with atomic_files.write_atomically(target) as temporary_path:
        temporary_path.write_text("new")
    assert (target.stat().st_gid == group, get_mode(target)) == ((True, 0o640) if can_change_group else (False, 0o600))


@pytest.mark.parametrize("failing_call", ["open", "fsync", "replace"])
def test_write_errors_name_the_users_path(run_cli, monkeypatch, temporary_file_kind, failing_call):
    def raise_disk_full(path, *_):
        raise OSError(errno.ENOSPC, "No space left on device", None if isinstance(path, int) else path)

    Path("cohort").mkdir()
    files_before = list_files()
    monkeypatch.setattr(os, failing_call, raise_disk_full)
    assert run_cli("simulate two-class -n 5 --out five.csv", 1).stderr.endswith("device: 'five.csv'\n")
    expected = "cohort" if failing_call == "open" else "cohort/visits.csv"
    assert run_cli("simulate two-class -n 5 --out cohort", 1).stderr.endswith(f"device: {expected!r}\n")
    assert list_files() == files_before


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("ignored", [False, True])
def test_a_signal_discards_staged_files_unless_it_is_ignored(run_cli, monkeypatch, temporary_file_kind, name, ignored):
    number, files_before = signal.Signals[name], list_files()
    handlers = {member: signal.getsignal(member) for member in (signal.SIGTERM, signal.SIGHUP)}
    monkeypatch.setattr(cli, "gc", Mock())
    monkeypatch.setattr("sys.argv", ["pyrojlcm", *FIT_COMMAND.split()])
    monkeypatch.setattr("pyrojlcm.cli.actions.write_settings_used", lambda *_: signal.raise_signal(number))
    signal.signal(number, signal.SIG_IGN if ignored else lambda *_: pytest.fail("no handler was installed"))
    try:
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
    finally:
        for member, handler in handlers.items():
            signal.signal(member, handler)
    assert (exit_info.value.code, list_files() == files_before) == ((0, False) if ignored else (128 + number, True))


KILLED_WRITER = """
import os, signal
from pathlib import Path
from pyrojlcm.cli.output import open_output_directory
from pyrojlcm.common.atomic_files import write_atomically

with open_output_directory(Path("results"), ["classes.csv"], False) as add_file, write_atomically("model") as path:
    add_file("classes.csv", lambda path: path.write_text("patient data"))
    path.write_text("patient data")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_sigkill_leaves_no_file(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except AttributeError, OSError:
        pytest.skip("needs unnamed temporary files")
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER], cwd=tmp_path).returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []
