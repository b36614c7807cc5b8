import gzip
import json
import shutil
import subprocess
import sys
from contextlib import nullcontext

import jiwer
import pytest
from PIL import Image
from support.images import encoded, outcomes, picture, pictures_in, redness, shades
from support.server import Raw, Server

import slmgate
from slmgate.data.loading import load_dataset, load_examples
from slmgate.data.overlap import find_overlap
from slmgate.data.registry import Notes, Registry
from slmgate.errors import DataError, SlmgateError, UsageError
from slmgate.files.images import images_in
from slmgate.gating.groups import find_group
from slmgate.records import Example

RED = picture((7, 0, 0))
URL = f"data:image/png;base64,{encoded(RED)}"
TEXT = {"type": "text", "text": "What?"}


def chat(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}, {"role": "assistant", "content": "7"}]}


def looking(function=redness):
    return slmgate.FunctionModel(function, version="1")


FORMS = {
    "path": {"input": "What?", "Image": "a/red.png", "expected": "7"},
    "Windows path": {"input": "What?", "images": ["a\\red.png"], "expected": "7"},
    "data URL": {"input": "What?", "image": URL, "expected": "7"},
    "Hugging Face": {"question": "What?", "image": {"bytes": encoded(RED), "path": "gone.png"}, "answer": "7"},
    "LLaVA": {
        "image": "a/red.png",
        "conversations": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "7"}],
    },
    "LLaMA-Factory": {"instruction": "<image>What?", "input": "", "output": "7", "images": ["a/red.png"]},
    "TRL": chat({"type": "image", "text": None}, TEXT) | {"images": [{"bytes": None, "path": "a/red.png"}]},
    "Chat Completions": chat({"type": "image_url", "image_url": {"url": URL}}, TEXT),
    "Responses": chat({"type": "input_image", "image_url": URL}, TEXT),
    "Messages": chat({"type": "image", "source": {"type": "base64", "data": encoded(RED)}}, TEXT),
    "transformers": chat({"type": "image", "image": "a/red.png"}, TEXT),
    "Ollama": {"messages": [{"role": "user", "content": "What?", "images": [encoded(RED)]}], "expected": "7"},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_example(project, jsonl, form):
    usual = jsonl("in/usual.jsonl", [{"input": "What?", "image": URL, "expected": "7"}])
    (project / "in/a").mkdir()
    (project / "in/a/red.png").write_bytes(RED)
    [wanted], [found] = load_examples(usual), load_examples(jsonl("in/rows.jsonl", [FORMS[form]]))
    assert (found.id, found.input, found.expected) == (wanted.id, wanted.input, "7")
    assert len(images_in(found.input)) == 1 and len(json.dumps(found.input)) < 200


@pytest.mark.parametrize("kind", ["folder", "parquet", "pillow"])
def test_tables_folders_and_values_are_read(project, kind):
    import pyarrow.parquet

    (project / "set").mkdir()
    (project / "set/red.png").write_bytes(RED)
    (project / "set/metadata.csv").write_text("file_name,text\nred.png,7\n")
    table = pyarrow.Table.from_pylist([{"image": {"bytes": RED, "path": "x.png"}, "label": "7"}])
    pyarrow.parquet.write_table(table, "set.parquet")
    data = {"folder": "set", "parquet": "set.parquet", "pillow": [{"image": Image.open("set/red.png"), "gold": "7"}]}
    assert [one.scores["score"] for one in outcomes(slmgate.run(redness, data=data[kind]))] == [1]


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("gone.png", "'gone.png' cannot be used: there is no such file"),
        ("cut.png", "it is damaged"),
        ("huge.png", "more than 64,000,000 pixels"),
        ("pages.tiff", "several pages"),
        ("deep.png", "16 or 32 bits"),
        ("exif.png", "it is damaged"),
        ([], "has an `<image>` mark, and the row lists no image"),
        ("http://127.0.0.1:9/a.png?key=secret", r"a\.png' cannot be used: slmgate fetches no URL"),
        ("data:image/png;base64,AAAA", "the image in this row cannot be used: it is damaged"),
        ([URL, URL], "places for 1 images, and the row lists 2"),
    ],
)
def test_a_bad_image_names_its_row_before_any_inference(project, jsonl, image, cause):
    (project / "cut.png").write_bytes(picture("red", size=(99, 99))[:-40])
    Image.new("L", (2, 2)).save("pages.tiff", save_all=True, append_images=[Image.new("L", (2, 2))])
    Image.new("I;16", (2, 2), 30_000).save("deep.png")
    Image.new("L", (2, 2)).save("exif.png", exif=b"Exif\0\0not a TIFF header")
    if image == "huge.png":
        Image.new("1", (8001, 8000)).save(image)
    jsonl("rows.jsonl", [{"input": "<image>?", "image": one, "expected": "7"} for one in (URL, image)])
    asked = []
    with pytest.raises(DataError, match=f"rows.jsonl, line 2: .*{cause}"):
        slmgate.run(lambda messages: asked.append(messages), data="rows.jsonl")
    assert not asked


def test_an_overwritten_image_is_asked_again_and_a_renamed_one_is_not(project, jsonl):
    rows = shades(project, 3)
    assert slmgate.run(looking(), data=jsonl("rows.jsonl", rows)).runs[0].generated == 3
    (project / "pictures/0.png").write_bytes(picture((99, 0, 0)))
    (project / "pictures/1.png").rename("other.png")
    rows[1]["image"] = "other.png"
    again = slmgate.run(looking(), data=jsonl("rows.jsonl", rows))
    assert again.runs[0].generated == 1 and [one.output for one in outcomes(again)] == ["99", "1", "2"]


def test_a_photo_is_turned_upright_and_the_prompt_stands_beside_it(project, jsonl, configure):
    exif = Image.Exif()
    exif[0x0112] = 6
    (project / "photo.jpg").write_bytes(picture("red", "JPEG", (40, 20), exif=exif))
    jsonl("rows.jsonl", [{"image": "photo.jpg", "total": "9.00"}])
    configure(tasks={"t": {"data": "rows.jsonl", "prompt": "The total?", "columns": {"expected": "total"}}})
    asked = []
    slmgate.run(lambda messages: asked.append(messages) or "9.00")
    [image], [turn] = pictures_in(asked[0]), asked[0]
    assert (image.size, image.getexif().get(0x0112)) == ((20, 40), None)
    assert turn["content"][1:] == [{"type": "text", "text": "The total?"}]


def test_a_column_that_is_no_image_is_never_dropped_silently(jsonl, configure):
    for key, value in {
        "image": "nginx:1",
        "image_path": "a.png",
        "scan": "a.png",
        "jpg": {"bytes": encoded(RED)},
    }.items():
        with pytest.raises(DataError, match=f"its `{key}` was not read as an image"):
            slmgate.run(lambda messages: "no", data=[{"input": "Is it old?", key: value, "expected": "no"}])
    jsonl("rows.jsonl", [{"input": "Is it old?", "image": "gone.png", "expected": "no"}])
    configure(tasks={"t": {"data": "rows.jsonl", "columns": {"ignore": ["image"]}}})
    assert outcomes(slmgate.run(lambda messages: messages[0]["content"]))[0].output == "Is it old?"


def test_splits_and_clusters_go_by_image(project, jsonl):
    rows = shades(project, 30)
    rows += [row | {"input": "And in words?"} for row in rows]
    published = slmgate.data_add(jsonl("rows.jsonl", rows), name="red", heldout=0.5)
    splits = [example.split for example in load_dataset("red", project).examples]
    assert published.copies == 0 and 10 < published.heldout < 50 and splits[:30] == splits[30:]

    def half_blind(messages):
        return redness(messages) if int(redness(messages)) % 2 else "?"

    once, twice = (slmgate.gate(half_blind, baseline=redness, data=jsonl("x.jsonl", rows[:n])) for n in (30, 60))
    assert not once.passed and twice.rows[0].n == 60
    assert twice.rows[0].hi - twice.rows[0].lo > 0.9 * (once.rows[0].hi - once.rows[0].lo)


def test_overlap_goes_by_image_and_not_by_the_instruction(project, jsonl):
    rows = shades(project, 6)
    dataset = load_dataset(str(jsonl("test.jsonl", rows[:4])), project)
    shutil.copy("pictures/1.png", "copy.png")
    inline = chat({"type": "image_url", "image_url": {"url": encoded(picture((2, 0, 0)))}}, TEXT)
    training = [jsonl("train.jsonl", [*rows[4:], {"images": ["copy.png"], "input": "Else"}, inline])]
    (project / "train.csv").write_text("image,text\npictures/3.png,three\n")
    found = find_overlap([*training, project / "train.csv"], [dataset])
    assert [(match.id, match.line) for match in found] == [
        (e.id, n) for e, n in zip(dataset.examples[1:], (3, 4, 2), strict=True)
    ]
    assert len(find_overlap([project / "pictures"], [dataset])) == 4
    with pytest.raises(DataError, match=r"train\.jsonl, line 1: the image 'gone\.png'"):
        find_overlap([jsonl("train.jsonl", [{"image": "gone.png"}])], [dataset])


def test_a_release_and_a_pack_keep_each_image_once(project, jsonl, cli):
    rows = shades(project, 3)
    slmgate.data_add(jsonl("rows.jsonl", [*rows, *(row | {"input": "Again?"} for row in rows)]), name="red", heldout=0)
    shutil.rmtree("pictures")
    kept = sorted((project / "slmgate-datasets/red/images").iterdir())
    with Server(lambda body: redness(body["messages"]) if pictures_in(body["messages"]) else "?") as server:
        [run] = cli("run", f"{server.url}#m", "--data", "red", "--allow-unpinned", "--json").json["runs"]
    assert len(kept) == 3 and len(server.requests) == 6 + 2
    kept[0].write_bytes(RED)
    with pytest.raises(DataError, match="red@1 was edited after its release"):
        load_dataset("red", project)
    shutil.rmtree("slmgate-datasets")
    cli("pack", run["id"], "-o", "red.slmpack")
    lines = gzip.decompress((project / "red.slmpack").read_bytes()).splitlines(keepends=True)
    assert len(lines) == 2 + 6 + 3
    cli("unpack", "red.slmpack", env={"SLMGATE_HOME": "other"})
    assert sorted(path.name for path in (project / "other/images").iterdir()) == [path.name for path in kept]
    (project / "bad.slmpack").write_bytes(gzip.compress(b"".join([*lines[:-1], lines[-2]])))
    with pytest.raises(DataError, match="does not match its hash"):
        slmgate.unpack("bad.slmpack")


def test_an_older_release_opens_and_runs_only_if_it_holds_the_bytes(project):
    for name, url in (("whole", URL), ("address", "http://127.0.0.1:9/a.png")):
        asked = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        assert Registry(project).publish(name, 1, [Example("a", asked, "7")], Notes(), {}).format == 1
        assert load_dataset(name, project).examples[0].input == asked
    assert outcomes(slmgate.run(redness, data="whole"))[0].output == "7"
    with pytest.raises(DataError, match="only an image's address"):
        slmgate.run(redness, data="address")


def test_a_server_that_drops_images_is_refused(project, jsonl):
    def blind(body):
        for turn in body["messages"]:
            turn["content"] = "How red is it?"
        return "0"

    with Server(blind) as server, pytest.raises(UsageError, match="has an image, which the model cannot see"):
        slmgate.run(f"{server.url}#m", data=jsonl("rows.jsonl", shades(project, 2)), allow_unpinned=True)


@pytest.mark.parametrize("sees", [True, False])
def test_a_server_that_counts_no_tokens_must_answer_differently_with_an_image(project, jsonl, sees):
    def uncounted(body):
        message = {"role": "assistant", "content": str(len(pictures_in(body["messages"])) if sees else 0)}
        return Raw(json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}))

    with Server(uncounted) as server, nullcontext() if sees else pytest.raises(UsageError, match="cannot see"):
        result = slmgate.run(f"{server.url}#m", data=jsonl("rows.jsonl", shades(project, 2)), allow_unpinned=True)
        assert [one.output for one in outcomes(result)] == ["1", "1"]


def test_a_judge_does_not_grade_without_the_image_or_a_gold(jsonl, configure):
    jsonl("rows.jsonl", [{"input": "What?", "image": URL}])
    with Server() as server, pytest.raises(SlmgateError, match="a judge is not shown its image"):
        judge = {"type": "judge", "model": "j"}
        configure(tasks={"t": {"data": "rows.jsonl", "scorers": [judge]}}, models={"j": {"source": server.url}})
        slmgate.run(redness, allow_unpinned=True)


def test_cer_and_wer_are_those_of_jiwer(project):
    golds, said = (
        ["TOTAL 9.00", "SYL  ROASTED SDN. BHD.", "06/03", "a"],
        ["TOTAL 9.00 ", "SYL ROASTEO BHD.", "", "b c d"],
    )
    rows = [{"input": str(place), "expected": gold} for place, gold in enumerate(golds)]
    decision = slmgate.gate(said, baseline=golds, data=rows, scorer="cer")
    found = {row.metric: row for row in decision.rows if row.slice == "overall"}
    assert found["cer"].candidate == pytest.approx(jiwer.cer(golds, said), abs=1e-6) and found["cer"].lower_is_better
    assert found["wer"].candidate == pytest.approx(jiwer.wer(golds, said), abs=1e-6)


@pytest.mark.slow
def test_a_run_on_text_imports_no_image_library(project):
    run = "slmgate.run(lambda messages: 'a', data=[{'input': 'q', 'expected': 'a'}])"
    subprocess.run([sys.executable, "-c", f"import sys, slmgate; {run}; assert 'PIL' not in sys.modules"], check=True)


def test_a_trace_names_a_stage_that_is_blind(project, jsonl):
    data = jsonl("rows.jsonl", shades(project, 30))
    [cause] = slmgate.trace(redness, lambda messages: "7", data=data).stages[1].causes
    assert (cause.kind, cause.detail) == ("images", "blind")
    assert not slmgate.trace(redness, lambda messages: redness(messages), data=data).stages[1].causes


def test_fewer_tokens_for_an_image_are_other_tiling_and_no_cut_prompt(project, jsonl):
    def server(tokens, answer):
        def reply(body):
            shown = pictures_in(body["messages"])
            said = {"role": "assistant", "content": answer(int(redness(body["messages"]))) if shown else "?"}
            usage = {"prompt_tokens": tokens if shown else 9, "completion_tokens": 1}
            return Raw({"choices": [{"message": said, "finish_reason": "stop"}], "usage": usage}, 200)

        return Server(reply)

    options = {"data": jsonl("rows.jsonl", shades(project, 30)), "allow_unpinned": True}
    with server(600, str) as tiled, server(80, lambda red: str(red + 50)) as worse, server(80, str) as same:
        [cause] = slmgate.trace(f"{tiled.url}#a", f"{worse.url}#b", **options).stages[1].causes
        assert cause.detail == "tiling" and "600 tokens becomes one of 80" in cause.message
        assert not slmgate.trace(f"{tiled.url}#a", f"{same.url}#b", **options).stages[1].causes


def test_options_a_system_prompt_and_variants_keep_the_image(jsonl, configure):
    row = {
        "question": "Which colour is it?",
        "image": URL,
        "choices": ["blue", "black"],
        "answer": "B",
        "system": "Look.",
    }
    configure(tasks={"t": {"data": jsonl("rows.jsonl", [row]), "variants": ["case"]}})
    asked = []
    plain, varied = outcomes(slmgate.run(lambda messages: asked.append(messages) or "B"))
    assert plain.scores["score"] == varied.scores["score"] == 1 and asked[0] != asked[1]
    for system, user in asked:
        assert system["content"] == "Look." and len(pictures_in([user])) == 1 and "black" in user["content"][1]["text"]


def test_recorded_outputs_are_matched_by_image(project, jsonl):
    rows = shades(project, 2)
    data, first = jsonl("rows.jsonl", rows), jsonl("first.jsonl", [{"output": "0", **rows[0]}])
    assert [one.output for one in outcomes(slmgate.run(first, data=data))] == ["0", ""]
    by_id = [{"id": one.id, "input": "How red is it?", "output": one.expected} for one in load_examples(data)]
    assert [one.output for one in outcomes(slmgate.run(jsonl("all.jsonl", by_id), data=data))] == ["0", "1"]


def test_the_subfolders_of_an_image_folder_are_its_classes(project):
    for red in (7, 200):
        (project / f"set/test/{red}").mkdir(parents=True)
        (project / f"set/test/{red}/a.PNG").write_bytes(picture((red, 0, 0)))
        (project / f"set/test/{red}/.DS_Store").write_bytes(b"")
    found = [(one.example.id, one.scores["score"]) for one in outcomes(slmgate.run(redness, data="set/test"))]
    assert sorted(found) == [("200/a.PNG", 1), ("7/a.PNG", 1)]
    assert [one.expected for one in load_examples(project / "set/test/7")] == [None]
    with pytest.raises(DataError, match=r"holds splits\. Name one: .*test"):
        load_examples(project / "set")
    (project / "set/test/loose.png").write_bytes(RED)
    with pytest.raises(DataError, match="at several depths"):
        load_examples(project / "set/test")


@pytest.mark.parametrize("name", ["sheet.csv", "sheet.jsonl"])
def test_a_sheet_names_files_of_images_and_gives_the_same_inputs(project, jsonl, name):
    rows = [*shades(project, 2), {"image": "pictures/0.png"}, {"input": "A <image> B", "image": "pictures/1.png"}]
    slmgate.data_sample(log := jsonl("log.jsonl", rows), output=name)
    wanted = [one.input for one in load_examples(log)]
    shutil.rmtree(project / "pictures")
    assert "base64" not in (project / name).read_text()
    assert len(list((project / f"{name}.images").iterdir())) == 2
    assert sorted(map(str, wanted)) == sorted(str(one.input) for one in load_examples(project / name))


def test_losses_are_explained_by_the_shape_of_the_upright_image(project, jsonl):
    on_its_side = Image.Exif()
    on_its_side[0x0112] = 6
    for n in range(40):
        width = 20 + n
        size, exif = ((3 * width, width), on_its_side) if n % 4 == 0 else ((width, 2 * width), b"")
        (project / f"{n}.jpg").write_bytes(picture("red", "JPEG", size, exif=exif))
    examples = load_examples(jsonl("rows.jsonl", [{"input": "What?", "image": f"{n}.jpg"} for n in range(40)]))
    group = find_group(examples, [n % 4 == 0 for n in range(40)])
    assert (group.description, group.lost, group.size) == ("an image more than 2 times as high as it is wide", 10, 10)


def test_an_address_or_a_document_is_no_image_and_a_second_image_is_one():
    row = {"input": "What?", "expected": "7", "url": "https://example.com/a", "from": "a.pdf"}
    assert slmgate.run(lambda messages: "7", data=[row]).runs[0].metrics["score"] == 1
    with pytest.raises(DataError, match="its `image_2` was not read"):
        slmgate.run(redness, data=[row | {"image": URL, "image_2": URL}])


def test_a_log_whose_images_would_not_be_sent_is_refused(jsonl):
    log = jsonl("log.jsonl", [{"input": f"Order {n}?", "image_path": f"{n}.png"} for n in range(50)])
    with pytest.raises(DataError, match="its `image_path` was not read"):
        slmgate.shadow(looking(), looking(str), traffic=log)
    with pytest.raises(DataError, match="its `image_path` was not read"):
        slmgate.data_sample(log, output="sample.csv")


def test_a_missing_cell_of_an_image_is_pointed_out(project, caplog):
    first, second = shades(project, 2)
    slmgate.run(lambda messages: "0", data=[first, second | {"id": "gap", "image": ""}])
    assert "ask what others ask about theirs: 1, such as 'gap'" in caplog.text


def test_an_output_for_another_image_gets_no_score(project, jsonl):
    rows = [row | {"id": row["expected"]} for row in shades(project, 3)]
    shown = ("pictures/0.png", "pictures/0.png", "/elsewhere/2.png")
    made = [row | {"image": image, "output": row["id"]} for row, image in zip(rows, shown, strict=True)]
    found = outcomes(slmgate.run(jsonl("made.jsonl", made), data=jsonl("rows.jsonl", rows)))
    assert {one.example.id: one.scores.get("score") for one in found} == {"0": 1, "1": None, "2": 1}
    with pytest.raises(DataError, match="'1' was made for another input"):
        slmgate.run(made, data="rows.jsonl")


@pytest.mark.parametrize(
    "row",
    [
        {"image_path": "bare"},
        {"image": "bare"},
        {"scan": "a.png"},
        {"jpg": {"bytes": encoded(RED)}},
        {"q": "<img>a.png</img>?"},
    ],
)
def test_overlap_finds_an_image_in_any_column(project, jsonl, row):
    for name in ("bare", "a.png"):
        (project / name).write_bytes(RED)
    test = jsonl("test.jsonl", [{"id": "red", "input": "What?", "image": URL, "expected": "7"}])
    assert [one.id for one in slmgate.overlap(jsonl("train.jsonl", [row]), against=[test]).flagged] == ["red"]


def test_a_shadow_leaves_out_a_held_out_image_under_any_question(project, jsonl, configure):
    rows = shades(project)
    heldout = slmgate.data_add(jsonl("rows.jsonl", rows), name="shades", heldout=0.5).heldout
    configure(tasks={"t": {"data": "shades"}})
    log = jsonl("log.jsonl", [{"input": "Red?", "image": row["image"]} for row in rows])
    reasons = slmgate.shadow(looking(), looking(str), traffic=log).reasons
    assert any(f"{heldout} rows of the log were left out" in reason.message for reason in reasons)


def test_a_folder_of_classes_as_people_keep_it(project):
    for folder in ("set/valid", "elsewhere"):
        (project / folder).mkdir(parents=True)
        (project / folder / "a.jfif").write_bytes(picture("red", "JPEG"))
    (project / "set/invalid").symlink_to(project / "elsewhere")
    (project / "set/README.md").touch()
    assert [one.expected for one in load_examples(project / "set")] == ["invalid", "valid"]
    (project / "set/valid/notes.txt").touch()
    with pytest.raises(DataError, match=r"notes\.txt is not an image"):
        load_examples(project / "set")
    for folder in ("deep/good/camera1", "deep/dented/camera2"):
        (project / folder).mkdir(parents=True)
        (project / folder / "a.png").write_bytes(RED)
    with pytest.raises(DataError, match="at several depths"):
        load_examples(project / "deep")
