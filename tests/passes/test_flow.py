import math
import random

import networkx as nx
import pytest

from autopar.passes.flow import SINK, SOURCE, sink_side


@pytest.mark.parametrize("seed", range(20))
def test_cutting_the_parts_apart_gives_the_cut_of_the_whole(seed):
    rng, arcs = random.Random(seed), []
    for layer in range(6):
        own = random.Random(rng.randrange(3))  # Some layers are alike.
        for index in range(5):
            ends = [(SOURCE, (layer, index)), ((layer, index), SINK)]
            arcs += [(*each, own.randint(0, 3)) for each in ends if own.random() < 0.6]
            others = own.sample([other for other in range(5) if other != index], own.randint(0, 2))
            arcs += [((layer, index), (layer, other), own.choice([1, 2, math.inf])) for other in others]
    arcs.append(((0, 0), (rng.randrange(1, 6), 0), 1))
    whole = nx.DiGraph()
    whole.add_weighted_edges_from(arcs, weight="capacity")
    assert sink_side(arcs) == nx.minimum_cut(whole, SOURCE, SINK)[1][1] - {SINK}
