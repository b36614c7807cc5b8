"""Detects which tool wrote a results file."""

from itertools import chain
from pathlib import Path

from slmgate.files.output_rows import promptfoo_results
from slmgate.files.rows import read_rows
from slmgate.interop.inspect_logs import is_inspect_log, read_inspect
from slmgate.interop.lm_eval_logs import read_lm_eval_folder, read_lm_eval_results, read_lm_eval_samples
from slmgate.interop.logs import Keys, Log
from slmgate.interop.promptfoo_logs import read_promptfoo
from slmgate.interop.score_files import read_score_rows


def read_log(path: Path, keys: Keys) -> Log:
    if path.is_dir():
        return read_lm_eval_folder(path, keys)
    if is_inspect_log(path):
        return read_inspect(path, keys)
    rows = read_rows(path)
    first = next(rows, None)
    has = first.values.keys() if first else set()
    if first and has >= {"results", "configs"}:
        return read_lm_eval_results(path, first.values, keys)
    read = read_lm_eval_samples if has >= {"doc_id", "filtered_resps"} else read_score_rows
    if first and promptfoo_results(first.values):
        read = read_promptfoo
    return read(path, chain([first] if first else [], rows), keys)
