"""Progress, in a terminal or in Jupyter. Nothing is written to a file or a pipe, or stays afterwards."""

from typing import Any


def progress_bar(description: str, **keywords: Any) -> Any:
    from tqdm.auto import tqdm

    return tqdm(desc=description, leave=False, disable=None, **keywords)
