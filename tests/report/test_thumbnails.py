from playwright.sync_api import expect
from support.images import picture, redness, shades

import slmgate


def test_a_report_shows_each_example_s_own_image_and_no_held_out_one(project, jsonl, open_page):
    rows = shades(project, 14)
    (project / "pictures/0.png").write_bytes(picture((0, 0, 0), size=(1600, 800)))
    rows[1]["heldout"] = True
    slmgate.data_add(jsonl("rows.jsonl", [row | {"id": f"e{n}"} for n, row in enumerate(rows)]), name="red", heldout=0)
    slmgate.gate(lambda messages: "?", baseline=redness, data="red", split="all").save("report.html")
    page = open_page((project / "report.html").read_text())
    expect(page.locator(".example img")).to_have_count(13)
    first = page.locator(".example", has=page.get_by_text("e0", exact=True))
    expect(first.locator("img")).to_have_js_property("naturalWidth", 320)
    expect(first.locator(".input")).to_contain_text("]\nHow red is it?")
