"""A captured kernel depends programmatically only on one that lets it start early."""

import torch
from cuda.bindings import driver

import cutebuild as cb
from cutebuild.runtime import graph_edges


def test_a_chain_of_our_kernels_and_torchs_replays_in_order(chip):
    with chip("sm90", simulate=False) as device:
        gemm = cb.build_gemm(arch="sm90", a="bf16")
        if device == "cpu":
            return
        x, side = torch.zeros(512, 512, dtype=torch.bfloat16, device=device), torch.cuda.Stream()
        flip, edges = torch.eye(512, dtype=x.dtype, device=device).flip(0).T, []

        def flipped(y):
            y = gemm(y, flip)
            if torch.cuda.is_current_stream_capturing():
                (node,) = driver.cuStreamGetCaptureInfo(torch.cuda.current_stream().cuda_stream)[4]
                edges.append(len(graph_edges._programmatic_edges(node)))
            return y

        def chain():
            y, own = flipped(flipped(flipped(x) + 1)), torch.cuda.current_stream()
            side.wait_stream(own)
            with torch.cuda.stream(side):
                y.mul_(2)
            x.neg_()
            own.wait_stream(side)
            return flipped(y)

        chain()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = chain()
        assert edges == [0, 0, 1, 0]
        for _ in range(20):
            wanted = 2 * (x.random_(-50, 50) + 1)
            graph.replay()
            assert torch.equal(result, wanted)
