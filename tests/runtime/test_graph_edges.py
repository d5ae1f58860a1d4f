"""Short kernels in a CUDA graph run side by side only where no memory orders them."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

import tl_mma
from tests.support import assert_exact, product
from tl_mma.runtime import captured_graph, graph_edges
from tl_mma.runtime.captured_graph import CapturedGraph

EARLY = 0x010001  # an edge's bytes, if its second kernel may start early


class PaperGraph:
    """A capture with no GPU. Its nodes are names."""

    def __init__(self):
        self.number, self.last, self.edges = id(self), frozenset(), {}
        self.has_allocations = False

    def add(self, node, edge=0):
        self.edges[node], self.last = dict.fromkeys(self.last, edge), frozenset([node])

    def parents(self, node):
        return self.edges[node]

    def set_parents(self, node, parents):
        if not self.has_allocations:
            self.edges[node] = dict.fromkeys(parents, 0)
        return not self.has_allocations

    def add_last(self, nodes):
        self.last |= nodes

    def multiply(self, node, *inputs, into=None):
        def launch(*_):
            self.add(node, EARLY)
            return torch.empty(4) if into is None else into

        return graph_edges._captured(launch, inputs)


@pytest.fixture
def graph(monkeypatch):
    graph = PaperGraph()
    monkeypatch.setattr(graph_edges, "CapturedGraph", lambda stream: graph)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=0))
    graph.add("norm")
    yield graph
    graph_edges._latest.set(None)


def test_projections_of_one_input_wait_only_for_it(graph):
    x, weight = torch.empty(4), torch.empty(4)
    results = [graph.multiply(name, x, weight) for name in "qkv"]
    graph.multiply("next", results[0], weight)
    assert [graph.edges[name] for name in "qkv"] == [{"norm": 0}] * 3
    assert graph.edges["next"].keys() == {*"qkv"}


@pytest.mark.parametrize("hazard", ["reads the result", "reuses the result", "reuses the weight", "another input"])
def test_a_product_stays_behind_one_that_it_may_depend_on(graph, hazard):
    x, weight, other = torch.empty(4), torch.empty(4), torch.empty(4)
    first = graph.multiply("first", x, weight)
    inputs = other if hazard == "another input" else x, first if hazard == "reads the result" else other
    graph.multiply("second", *inputs, into={"reuses the result": first, "reuses the weight": weight}.get(hazard))
    assert graph.edges["second"] == {"first": EARLY}


@pytest.mark.parametrize("edge", [0, EARLY])
def test_a_product_stays_behind_another_librarys_kernel_and_starts_early_if_that_did(graph, edge):
    x, weight, results = torch.empty(4), torch.empty(4), torch.empty(4)
    graph.multiply("first", x, weight, into=results)
    graph.add("between", edge)
    graph.multiply("second", x, weight)
    assert graph.edges["second"] == {"between": edge}


def test_many_products_of_one_input_run_a_few_at_a_time(graph):
    x, weight, results = torch.empty(4), torch.empty(4), []
    for node in range(100):
        results.append(graph.multiply(node, x, weight))
    assert max(map(len, graph.edges.values())) == 8


def test_a_graph_whose_edges_cannot_be_removed_stays_a_chain(graph):
    x, weight, graph.has_allocations = torch.empty(4), torch.empty(4), True
    _results = [graph.multiply(name, x, weight) for name in "qk"]
    assert (graph.edges["k"], graph.last) == ({"q": EARLY}, {"k"})


def test_another_threads_kernel_on_the_stream_still_waits_for_every_product(graph, monkeypatch):
    x, weight = torch.empty(4), torch.empty(4)
    _result = graph.multiply("q", x, weight)
    monkeypatch.setattr(graph, "add_last", lambda nodes: (graph.add("other"), PaperGraph.add_last(graph, nodes)))
    graph.multiply("k", x, weight)
    assert "other" in graph.last
    assert graph.edges["other"].keys() == {"k"}
    assert "q" in graph.edges["k"]


def test_an_older_driver_keeps_the_streams_order(monkeypatch):
    monkeypatch.setattr(captured_graph, "_driver", SimpleNamespace)
    assert graph_edges.with_better_edges(torch.neg) is torch.neg


@pytest.mark.gpu
@pytest.mark.parametrize("slow_is_first", [True, False])
def test_a_kernel_that_starts_early_waits_for_the_slowest_sibling(machine, slow_is_first):
    x, weight = machine.integers(16, 2048, limit=1), machine.integers(256, 2048, limit=1).mT
    wide, square = weight.mT.repeat(128, 1).mT, machine.integers(256, 256, limit=1)

    def step():
        results = [tl_mma.matmul(x, each) for each in ((wide, weight) if slow_is_first else (weight, wide))]
        return tl_mma.matmul(results[0 if slow_is_first else 1][:, -256:], square, out_dtype=torch.float32)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    for _ in range(5):
        x.copy_(machine.integers(16, 2048, limit=1))
        graph.replay()
        assert_exact(result, product(product(x, weight).bfloat16(), square))


@pytest.mark.gpu
def test_a_graph_in_which_another_library_allocates_replays_exactly(machine):
    x, weights = machine.integers(16, 2048, limit=1), machine.integers(2, 256, 2048, limit=1).mT
    driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
    tl_mma.matmul(x, weights[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert driver.cuMemAllocAsync(ctypes.byref(address), ctypes.c_size_t(256), stream) == 0
        assert driver.cuMemFreeAsync(address, stream) == 0
        negated = -x
        results = [tl_mma.matmul(negated, weight) for weight in weights]
    graph.replay()
    assert_exact(torch.stack(results), product(-x, weights))


@pytest.mark.gpu
def test_a_graph_of_siblings_and_their_hazards_replays_exactly(machine):
    source, weights = machine.integers(16, 2048, limit=1), machine.integers(3, 256, 2048, limit=1).mT
    square = machine.integers(256, 256, limit=1)

    def step():
        x = source + 0
        q, k, v = (tl_mma.matmul(x, weight) for weight in weights)
        widths = [len(CapturedGraph(torch.cuda.current_stream().cuda_stream).last)]
        behind_three = tl_mma.matmul(v, square, out_dtype=torch.float32)
        tl_mma.matmul(x, weights[0])  # freed at once, so the next takes its memory
        reused = tl_mma.matmul(x, weights[1])
        biased = tl_mma.matmul(x, weights[2], bias=reused)
        x.neg_()
        return widths, [q, k, v, behind_three, reused, biased, tl_mma.matmul(x, weights[0])]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        widths, results = step()
    assert widths == [3]
    for _ in range(20):
        source.copy_(machine.integers(16, 2048, limit=1))
        graph.replay()
        q, k, v = product(source, weights)
        expected = q, k, v, product(v.bfloat16(), square), k, v + k.bfloat16(), -q
        for actual, wanted in zip(results, expected, strict=True):
            assert_exact(actual, wanted)
