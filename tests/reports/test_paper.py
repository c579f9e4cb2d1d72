import json
import shutil
import sys

import numpy as np
import pytest

import damro_jax
from damro_jax import DamroError
from damro_jax.reports.tables import Table
from damro_jax.tasks import published
from damro_jax.tasks.chair import read_image_lists
from damro_jax.tasks.mme import Mme
from damro_jax.tasks.mme_data import read_labels
from damro_jax.tasks.pope import Pope, load_pope
from tests.attention_maps.test_inspect_page import browser  # noqa: F401
from tests.support import read_rows, write_mme, write_rows


def test_the_published_tables_agree_with_themselves():
    for methods in published.POPE.values():
        for precision, recall, f1, accuracy in (row for rows in methods.values() for row in rows):
            assert f1 == pytest.approx(2 * precision * recall / (precision + recall), abs=0.02)
            # Half of the questions are positive.
            assert accuracy == pytest.approx(50 + recall * (2 - 100 / precision) / 2, abs=0.05)
    for *tasks, total in (row for methods in published.MME.values() for row in methods.values()):
        assert sum(tasks) == pytest.approx(total, abs=0.05)
    assert Pope({}).published("llava", "m3id")["mean"]["accuracy"] == pytest.approx(84.5)


@pytest.mark.parametrize(
    ("name", "family", "known"),
    [
        ("llava-hf/llava-1.5-7b-hf", "llava", True),
        ("/models/llava-v1.5-7b-orbax/", "llava", True),
        ("llava-hf/llava-v1.6-vicuna-7b-hf", "llava-next", True),
        ("Salesforce/instructblip-vicuna-7b", "instructblip", True),
        ("llava-hf/llava-1.5-13b-hf", "llava", False),
        ("me/llava-1.5-7b-dpo", "llava", False),
    ],
)
def test_the_papers_models_are_known_by_name(name, family, known):
    assert published.is_paper_model(name, family) == known


def test_the_papers_data_is_known_by_content(shared, tmp_path):
    files = sorted((shared / "pope/questions").glob("coco_*"))
    rows = read_rows(files[0])
    renamed = load_pope([write_rows(tmp_path / "x.json", rows[::-1]), *files[1:]], locate=False)
    assert list(published.paper_splits(renamed).values()) == ["adversarial", "popular", "random", "mean"]
    assert not published.paper_splits(load_pope(write_rows(tmp_path / files[0].name, rows[:2910]), locate=False))
    assert published.is_paper_data(read_image_lists(shared / "chair/paper_images.jsonl", locate=False))
    assert "total" in published.paper_splits(Mme(read_labels([shared / "mme/lavin"])))


def test_figures_stand_beside_ours_only_for_the_papers_model_and_data(folder, finished, pope, tmp_path, monkeypatch):
    model = shutil.copytree(folder("llava"), tmp_path / "llava-1.5-7b-hf")
    out = shutil.copytree(finished.folder, tmp_path / "run")
    assert not damro_jax.run_evaluation(model, "pope", out, **pope).published
    monkeypatch.setitem(published.SPLITS, finished.task.fingerprint("popular")[:16], "popular")
    assert not damro_jax.run_evaluation(folder("llava"), "pope", out, **pope).published
    assert damro_jax.run_evaluation(folder("llava"), "pope", out, **pope, paper_model=True).published
    found = damro_jax.run_evaluation(model, "pope", out, **pope)
    ours = damro_jax.run_evaluation(model, "pope", out, **pope, parser="damro").scores["damro"]["popular"]
    beside = {p.metric: p for p in found.published if p.method == "damro"}
    assert {p.split for p in found.published} == {"popular"} and beside["accuracy"].published == 85.667
    assert [beside[metric].ours.value for metric in beside] == [ours[metric] for metric in beside]
    assert (
        "\u2020 marks" in str(found)
        and "85.67 \u2020" in str(found)
        and "max_new_tokens is 6 here, and 1024 in the paper" in str(found)
    )


def test_text_stays_text_in_tables():
    table = Table("t", ["a", "b"], [["x|<b>*_y_\x1b[2J\n", "1.0 [0.5, 2.0]"], ["[l](u) top_k", ""]])
    assert "\x1b" not in str(table) and len(str(table).splitlines()) == 5
    assert table.markdown().splitlines()[-2:] == [r"| x\|\<b\>\*\_y\_ [2J  | 1.0 [0.5, 2.0] |", r"| [l\](u) top_k |  |"]


def test_a_wide_table_goes_on_below():
    lines = Table("t", ["name", "first", "second"], [["x", "1", "2"]]).text(12).splitlines()
    assert lines == [
        "t",
        "name  first",
        "-----------",
        "x         1",
        "",
        "name  second",
        "------------",
        "x          2",
    ]


def test_headings_wrap_before_columns_move_and_a_pipe_gets_every_cell_whole():
    table = Table("t", ["name", "a long heading"], [["[red]:cat: " + "x" * 300, "1.0 [0.5, 2.0]"]])
    assert str(table).splitlines()[-1] == "  ".join(table.rows[0])
    assert max(map(len, table.text(60).splitlines())) <= 60 and table.text(60).count("x") == 300
    assert Table("", ["n", "says yes"], [["x", "12.5"]]).text(8).splitlines()[:2] == ["   says", "n   yes"]


@pytest.fixture
def reproduce(damro, folder, pope, photos, objects, synonyms, tmp_path):
    model = shutil.copytree(folder("llava"), tmp_path / "<img src=x>")
    data = ["--pope-questions", *pope["questions"], "--images", pope["images"], "--objects", objects]
    data += ["--synonyms", synonyms, "--mme-data", write_mme(tmp_path / "mme", photos)]
    return lambda *more: damro(
        "reproduce", "--model", model, "--mesh=1x1", "--max-new-tokens=6", "--out", tmp_path / "out", *data, *more
    )


def test_reproduce_checks_every_task_before_it_runs_one(reproduce, tmp_path):
    (tmp_path / "mme/existence/0.jpg").write_text("broken")
    with pytest.raises(DamroError, match=r"0\.jpg"):
        reproduce()
    assert not (tmp_path / "out").exists()


def test_reproduce_misses_pyarrow_before_it_downloads_anything(damro, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    for name in ("fetch", "fetch_mme"):
        monkeypatch.setattr(f"damro_jax.tasks.downloads.{name}", lambda *_: pytest.fail("a download began"))
    for command in (["reproduce"], ["evaluate", "mme"]):
        with pytest.raises(DamroError, match="install the `parquet` extra"):
            damro(*command, "--out", tmp_path)


def test_the_report_replaces_no_input(reproduce, synonyms, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.md").symlink_to(synonyms)
    with pytest.raises(DamroError, match=r"report\.md: is an input"):
        reproduce()


def test_reproduce(reproduce, tmp_path):
    first_lines = reproduce().splitlines()[:4]
    starts = ["POPE accuracy (higher is better): damro ", "CHAIR_s (lower is better): damro ", "MME score (higher"]
    assert all(map(str.startswith, first_lines, starts)) and "only for orientation" in first_lines[3]
    assert first_lines[1].endswith("The paper has -6.4.") and first_lines[2].endswith("The paper has +56.67.")
    for task, file in {"pope": "random.jsonl", "chair": "captions.jsonl", "mme": "color.txt"}.items():
        assert {path.parent.name for path in tmp_path.glob(f"out/{task}/answers/*/{file}")} == {
            "original",
            "vcd",
            "m3id",
            "damro",
        }
    markdown = (tmp_path / "out/report.md").read_text()
    for part in (
        "593.27 \u2020",
        "The MME data is not the paper's",
        "M3ID is a reconstruction",
        "only for orientation",
    ):
        assert part in markdown


def test_the_report_in_a_browser(reproduce, browser, tmp_path):  # noqa: F811
    reproduce()
    with browser.new_context(offline=True, viewport={"width": 400, "height": 800}) as context:
        page, fetched = context.new_page(), []
        page.on("request", lambda sent: fetched.append(sent.url))
        page.goto((tmp_path / "out/report.html").as_uri())
        assert len(fetched) == 1 and "<img src=x>" in page.inner_text("h1") and not page.locator("img").count()
        assert page.locator("#mme td.outside", has_text="593.27").count() == 2
        assert page.locator("#chair figure circle").count() == 2 * 4 * 2
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert page.locator("#mme h2").inner_text() == "MME" and "Table 11 for MME" in page.inner_text("#sources")
        assert "lower is better" in page.inner_text("#chair figure")

        # The axis's values say where the points stand.
        page.set_viewport_size({"width": 1200, "height": 700})
        ticks = page.locator("#mme figure text")
        places = [(box := tick.bounding_box())["x"] + box["width"] / 2 for tick in ticks.all()]
        dot = page.locator("#mme figure tr", has_text="damro").locator("circle.theirs").bounding_box()
        value = np.interp(dot["x"] + dot["width"] / 2, places, list(map(float, ticks.all_text_contents())))
        assert value == pytest.approx(593.27, abs=4)

        # Each task's result is on the first screen.
        lines = page.locator("#result li")
        box = lines.last.bounding_box()
        assert lines.count() == 3 and box["y"] + box["height"] < 700
        scores = json.loads((tmp_path / "out/mme/scores.json").read_text())
        for part in (f"{scores['damro']['total']['score']:.2f}", "within noise", "+56.67"):
            assert part in lines.last.inner_text()

        page.set_viewport_size({"width": 400, "height": 800})
        wide = page.locator("#pope details", has_text="beside the published").locator(".scroll")
        labels = wide.locator("tbody tr").first.locator(".label").all()
        before = [label.bounding_box()["x"] for label in labels]
        assert wide.evaluate("box => { box.scrollLeft = 9999; return box.scrollLeft }") > 200
        assert [label.bounding_box()["x"] for label in labels] == pytest.approx(before, abs=1) and len(labels) == 2


def test_the_report_folds_seeds_and_cites_only_what_was_run(reproduce, tmp_path):
    printed = reproduce("--tasks", "chair", "--seed", 1, 2)
    page = (tmp_path / "out/report.html").read_text()
    assert "\u00b1" in printed.splitlines()[0] and "seed=" not in printed
    assert "Table 3 for CHAIR." in page and "MME" not in page and "<dd>1, 2</dd>" in page
