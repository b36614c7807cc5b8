import re

from support.images import redness, shades

import slmgate


def test_a_run_s_page_shows_the_images_that_are_not_held_out(project, jsonl, serve, fetch):
    rows = shades(project, 4)
    rows[1]["heldout"] = True
    slmgate.data_add(jsonl("rows.jsonl", rows), name="red", heldout=0)
    [run] = slmgate.run(redness, data="red", split="all").runs
    status, page = fetch(f"{serve().rstrip('/')}/run?id={run.id}")
    assert status == 200 and len(re.findall('<img src="data:image/webp', page)) == 3
