"""How a kernel that a CUDA graph captures waits for the one before it.

Our kernels are launched as programmatic dependents, so that their set-up overlaps the previous kernel's end.
In a graph on an H100 that gains 1.3 µs after a kernel that lets them in early, and loses 0.5 µs after any
other. There the edge is made an ordinary one, which a capture allows.
"""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver

from cutebuild.runtime.context import checked

_last: dict[int, tuple[int, int]] = {}  # for each stream, the capture and the node of our last kernel


def _programmatic_edges(node: Any) -> list[tuple[Any, Any]]:
    """Those into a node: the earlier node of each, and its data."""
    count = driver.cuGraphNodeGetDependencies(node)[-1]
    if not count:
        return []
    _, nodes, edges, _ = driver.cuGraphNodeGetDependencies(node, count)
    return [(earlier, edge) for earlier, edge in zip(nodes, edges, strict=True) if edge.type]


def settle(stream: int) -> None:
    """Call this after launching on a stream that is being captured."""
    error, _, capture, graph, nodes, *_ = driver.cuStreamGetCaptureInfo(stream)
    checked((error,), "about a capture")
    for node in nodes or ():
        ours, _last[stream] = _last.get(stream), (int(capture), int(node))
        for earlier, edge in _programmatic_edges(node):
            if (int(capture), int(earlier)) != ours and not _programmatic_edges(earlier):
                checked(
                    driver.cuGraphRemoveDependencies(graph, [earlier], [node], [edge], 1), "to cut an edge"
                )
                checked(driver.cuGraphAddDependencies(graph, [earlier], [node], None, 1), "to add an edge")
