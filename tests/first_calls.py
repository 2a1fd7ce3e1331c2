"""Programs whose first launch finds no CUDA context or no kernel. Each is run by name, in a new process."""

import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch
from exact import ends, product, small

import cutebuild as cb


def operands(device):
    return small(40, 64, device=device), small(32, 64, device=device)


def forward(x, w):
    assert torch.equal(cb.linear(x, w), product(x, w.T))
    return True


def backward(device):
    (x, w), grad = operands(device), small(40, 32, device=device)
    cb.linear(x, w.requires_grad_()).backward(grad)
    assert torch.equal(w.grad, product(grad.T, x))


def new_thread(device):
    """Torch finds the result's memory in its cache, so nothing before the launch makes a context."""
    (x, w), results = operands(device), []
    forward(x, w)
    thread = threading.Thread(target=lambda: results.append(cb.linear(x, w)))
    thread.start()
    thread.join()
    assert torch.equal(*results, product(x, w.T))


def thread_pool(device):
    (x, w), offs = operands(device), ends(device, 7, 40)
    calls = [
        lambda: cb.linear(x, w),
        lambda: cb.grouped_matmul(x, w.T.expand(2, 64, 32), offs),
        lambda: cb.linear(cb.quantize(x, "e4m3", global_scale=0.5), cb.quantize(w, "e4m3", global_scale=1)),
    ] * 8
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda call: call(), calls) if device == "cuda" else [call() for call in calls]
        assert all(torch.equal(result, product(x, w.T)) for result in results)


def spawned_worker(device):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(backward, device).result()


def graph_capture(device):
    """Nothing has been loaded or allocated yet, the word that faults are reported to included."""
    (x, w), offs = operands(device), ends(device, 7, 30)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dense, grouped = cb.linear(x, w), cb.grouped_matmul(x, w.T.expand(2, 64, 32), offs)
    graph.replay()
    assert torch.equal(dense, product(x, w.T))
    assert torch.equal(grouped, dense * (torch.arange(40, device=device) < 30)[:, None])
    offs[0] = 35
    graph.replay()
    assert grouped.isnan().all()
    assert "offs[1] = 30" in error_of(cb.check)


def building_in_another_thread(device):
    with cb.building_for("sm100"), ThreadPoolExecutor() as pool:
        assert pool.submit(forward, *operands(device)).result()


def after_a_failed_kernel(device):
    """One of torch's own assertions leaves the context unusable for good."""
    (x, w), gemm = operands(device), cb.build_gemm(tile=(64, 32, 64))
    out = gemm(x, w.T)
    torch._assert_async(torch.zeros((), device=device))
    assert error_of(torch.cuda.synchronize)
    assert error_of(lambda: gemm(x, w.T, out=out))
    with ThreadPoolExecutor() as pool:
        assert pool.submit(error_of, lambda: gemm(x, w.T, out=out)).result()


def error_of(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)
    return ""


def build_kernels():
    """All that the programs launch."""
    for program in (backward, thread_pool):
        program("cpu")
    cb.build_gemm(tile=(64, 32, 64))


if __name__ == "__main__":
    globals()[sys.argv[1]]("cuda")
