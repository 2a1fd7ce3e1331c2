"""`explorer`, which imports ipywidgets only when it is called."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from cutebuild.spec.request import RequestKeywords, takes_request

if TYPE_CHECKING:
    from cutebuild.views.widgets import Explorer


@takes_request
def explorer(**request: Unpack[RequestKeywords]) -> Explorer:
    """Live controls in Jupyter, starting from a request. It needs the `notebooks` extra.

    A legal request shows its plan and the call that builds it. An illegal one has a button for each fix.
    """
    from cutebuild.views.widgets import Explorer

    return Explorer(dict(request))
