"""Rows of Parquet."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from slmgate.errors import DataError, MissingExtraError
from slmgate.files.rows import Reading, SourceRow
from slmgate.files.text import too_large
from slmgate.limits import MAX_UNPACKED_BYTES

_BATCH_ROWS = 1024


def pyarrow_module(needed_for: str = "Parquet") -> Any:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise MissingExtraError.naming(needed_for, "parquet") from None
    return pyarrow


def read(path: Path, reading: Reading) -> Iterator[SourceRow]:
    pyarrow = pyarrow_module()
    try:
        with path.open("rb") as stream:
            batches = pyarrow.parquet.ParquetFile(stream).iter_batches(_BATCH_ROWS, use_threads=False)
            yield from batch_rows(path, batches, reading)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path} is not a Parquet file that can be read: {error}") from None


def batch_rows(path: Path, batches: Iterable[Any], reading: Reading) -> Iterator[SourceRow]:
    """The rows of Arrow record batches, numbered from 1."""
    number = unpacked = 0
    for batch in batches:
        batch.validate(full=True)  # A damaged offset would crash the process.
        unpacked += batch.nbytes
        if reading.bounded and unpacked > MAX_UNPACKED_BYTES:
            raise too_large(path)
        # Through JSON, so that dates, decimals and NaN become what a JSON Lines export would hold.
        for values in msgspec.json.decode(msgspec.json.encode(batch.to_pylist(), enc_hook=str)):
            number += 1
            yield SourceRow(number, values)
