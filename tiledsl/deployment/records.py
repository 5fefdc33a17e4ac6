"""Where tuning keeps its choices: a JSON file of the user's, or else the disk cache."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from ..errors import TileError
from ..runtime.compile import disk_cache
from ..runtime.compile.files import replace_file
from ..runtime.notices import say_once
from .constants import spelling

FORMAT, VERSION = "tiledsl tuning", 1
LOCK_SECONDS = 30
_FIELDS = {"kernel": str, "device": str, "arguments": dict, "among": str, "choice": dict}
_PROBLEM = ("kernel", "arguments", "among")

Record = dict[str, Any]
"""Its kernel, arguments and candidates state a problem, and its choice is a device's answer."""


def _answers(records: list[Record], problem: Record) -> list[Record]:
    wanted = spelling([problem[name] for name in _PROBLEM])
    return [each for each in records if spelling([each[name] for name in _PROBLEM]) == wanted]


class CachedRecords:
    def __init__(self, source: str) -> None:
        self._source = source

    def _key(self, problem: Record) -> str:
        return disk_cache.digest(FORMAT, self._source, [problem[name] for name in _PROBLEM])

    def find(self, problem: Record) -> list[Record]:
        return list(json.loads(disk_cache.read(self._key(problem)) or "[]"))

    def add(self, record: Record, known: list[Record]) -> None:
        if (records := self.find(record)) == known:
            disk_cache.write(self._key(record), json.dumps([*records, record]).encode())


class RecordFile:
    """Records are only ever added, and fields that this release does not know are kept."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()

    def find(self, problem: Record) -> list[Record]:
        return _answers(self._read()["records"], problem)

    def add(self, record: Record, known: list[Record]) -> None:
        """Unless another process has answered for this device since `known` was read."""
        import filelock

        try:
            with filelock.FileLock(f"{self._path.resolve()}.lock", timeout=LOCK_SECONDS):
                content = self._read()
                new = [each for each in _answers(content["records"], record) if each not in known]
                if all(each["device"] != record["device"] for each in new):
                    content["records"].append(record)
                    replace_file(self._path, _laid_out(content).encode(), keep=True)
        except OSError as error:
            say_once(f"cannot save the tuning in {self._path}: {error.strerror or error}")

    def _read(self) -> dict[str, Any]:
        try:
            data = self._path.read_bytes()
        except FileNotFoundError:
            data = b""
        except OSError as error:
            raise TileError(f"cannot read {self._path}: {error.strerror}") from None
        if not data.strip():
            return {"format": FORMAT, "version": VERSION, "records": []}
        try:
            content: dict[str, Any] = json.loads(data)
            _check(content)
        except (ValueError, RecursionError) as error:
            raise TileError(
                f"the tuning file {self._path} cannot be used, and is left as it is: {error}"
            ) from None
        return content


def _check(content: Any) -> None:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f'it does not say "format": "{FORMAT}"')
    if (version := content.get("version")) != VERSION:
        raise ValueError(f"its version is {version!r}, and this tiledsl reads version {VERSION}")
    if not isinstance(content.get("records"), list):
        raise ValueError('it has no list of "records"')
    for number, record in enumerate(content["records"], 1):
        for name, kind in _FIELDS.items():
            if not isinstance(record, dict) or not isinstance(record.get(name), kind):
                raise ValueError(f'record {number} has no proper "{name}"')


def _laid_out(content: dict[str, Any]) -> str:
    """One record a line, grouped by kernel and device, so that versions of the file merge well."""
    records = sorted(content["records"], key=lambda each: (each["kernel"], each["device"]))
    head = json.dumps({name: value for name, value in content.items() if name != "records"})
    lines = ",\n".join(f"  {json.dumps(record)}" for record in records)
    return f'{head[:-1]}, "records": [\n{lines}\n]}}\n'
