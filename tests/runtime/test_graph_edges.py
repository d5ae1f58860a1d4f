"""Short kernels in a CUDA graph run side by side only where no memory orders them."""

from types import SimpleNamespace

import pytest
import torch

import tl_mma
from tests.support import assert_exact, product
from tl_mma.runtime import graph_edges
from tl_mma.runtime.captured_graph import CapturedGraph

EARLY = 0x010001  # an edge's bytes, if its second kernel may start early


class PaperGraph:
    """A capture with no GPU. Its nodes are names."""

    def __init__(self):
        self.number, self.last, self.edges = id(self), frozenset(), {}

    def add(self, node, edge=0):
        self.edges[node], self.last = dict.fromkeys(self.last, edge), frozenset([node])

    def parents(self, node):
        return self.edges[node]

    def set_parents(self, node, parents):
        self.edges[node] = dict.fromkeys(parents, 0)

    def set_last(self, nodes):
        self.last = nodes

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
