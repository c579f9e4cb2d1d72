import json
import os

import pytest

from damro_jax import DamroError
from damro_jax.runs.folder import RunFolder
from damro_jax.runs.journal import Journal, read_journal
from damro_jax.support.files import write_file

SETTINGS = {"methods": {"damro": {"alpha": 2}}}


def append(path, *entries):
    journal = Journal(path)
    for entry in entries:
        journal.append(entry)
    journal.close()


def test_a_journal_cut_at_any_byte_keeps_its_whole_lines(tmp_path):
    path, batches = tmp_path / "journal", [[[1, "a\n\u00e9]"], [2, ""]], [[3, "]]"]]]
    ends = []
    for batch in batches:
        append(path, *batch)
        ends.append(path.stat().st_size)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        append(path, "next")
        entries = read_journal(path)
        assert entries == [*(batches[0] + batches[1])[: len(entries) - 1], "next"]
        assert len(entries) - 1 >= sum(len(batch) for batch, end in zip(batches, ends, strict=True) if end <= size)


def test_writing_follows_a_link_and_spares_a_pipe(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_file(tmp_path / "link", "text")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_text() == "text"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DamroError, match="a folder or a device"):
        write_file(tmp_path / "pipe", "text")


def test_a_folder_resumes_only_under_its_own_settings(tmp_path):
    with RunFolder(tmp_path, SETTINGS, {"model": "a"}) as folder:
        folder.append("done")
        with pytest.raises(DamroError, match="another run is using"), RunFolder(tmp_path, SETTINGS, {}):
            pass
    other = RunFolder(tmp_path, {"methods": {"damro": {"alpha": 1}, "vcd": {}}}, {})
    with pytest.raises(DamroError, match=r"methods\.damro\.alpha was 2, is 1; methods\.vcd is new"), other:
        pass
    with RunFolder(tmp_path, SETTINGS, {"model": "renamed"}) as folder:
        assert folder.entries == ["done"]


def test_a_failure_keeps_results_but_does_not_bind_an_empty_folder(tmp_path):
    for settings, entries in (({"dtype": "too large"}, []), (SETTINGS, ["done"])):
        with pytest.raises(MemoryError), RunFolder(tmp_path, settings, {}) as folder:
            for entry in entries:
                folder.append(entry)
            raise MemoryError
    with RunFolder(tmp_path, SETTINGS, {}) as folder:
        assert folder.entries == ["done"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("scores.json", {}, "holds scores.json but no run.json"),
        ("run.json", [], "not the record of a damro run"),
        ("run.json", {"format": 2, "settings": SETTINGS}, "has format 2"),
    ],
)
def test_a_strangers_files_are_left_alone(tmp_path, name, content, message):
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(DamroError, match=message), RunFolder(tmp_path, SETTINGS, {}, ["scores.json"]):
        pass
    assert json.loads((tmp_path / name).read_text()) == content
