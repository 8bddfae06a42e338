"""Plain values, whatever form a caller gave them in."""

import json
import os
from typing import Any

StrPath = str | os.PathLike[str]


def as_json(content: Any) -> Any:
    """`content` as it would be read back from a file, even if it holds NumPy's numbers."""
    return json.loads(json.dumps(content, default=lambda number: number.item()))
