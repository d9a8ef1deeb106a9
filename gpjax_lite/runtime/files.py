"""Write files that appear only once they are complete, and recognise damaged ones."""

import contextlib
import os
import shutil
import tokenize
import uuid
import zipfile
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import BinaryIO

# What zipfile, json, NumPy and our own readers raise on bytes that they did not expect.
DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, SyntaxError),
    *(tokenize.TokenError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError),
)


@contextlib.contextmanager
def replacing(target: Path) -> Generator[BinaryIO]:
    """On an error, any old file is untouched and nothing is left behind."""
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
