"""Static facts that ride through TileLang's passes as JSON, in the annotations of an op."""

import hashlib
import json
from pathlib import Path
from typing import Any, ClassVar, Self

from tilelang import tvm

RECORD, SOURCE_DIGEST, CALLER, MEMORY_MAP = "tl_mma", "tl_mma_digest", "tl_mma_caller", "tl_mma_memory_map"


class Record:
    """The base of a frozen dataclass whose fields are numbers, text, tuples and other records."""

    _types: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls) -> None:
        Record._types[cls.__name__] = cls

    def to_json(self) -> str:
        return json.dumps(self, default=lambda record: {"record": type(record).__name__, **vars(record)})

    @classmethod
    def from_json(cls, text: str) -> Self:
        def restore(fields: dict[str, Any]) -> Any:
            record = cls._types[fields.pop("record")]
            return record(**{name: tuple(item) if isinstance(item, list) else item for name, item in fields.items()})

        return json.loads(text, object_hook=restore)


def source_digest(*folders: str) -> str:
    """Of the package's source in these folders. Call it on import, so that it describes the code that runs."""
    paths = (path for folder in folders for path in sorted((Path(__file__).parents[1] / folder).rglob("*.py")))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


# TileLang caches on the program before lowering, so the program must say which lowering it will get.
_LOWERING_DIGEST = source_digest("layouts", "schedules", "lowering")


def annotations(record: Record, caller: str) -> dict[str, Any]:
    """What marks a gemm op as ours. `caller` is the user's file and line, for errors that arise while lowering."""
    values = {RECORD: record.to_json(), SOURCE_DIGEST: _LOWERING_DIGEST, CALLER: caller}
    return {key: tvm.tirx.StringImm(value) for key, value in values.items()}
