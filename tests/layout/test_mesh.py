import pytest

import autopar as ap
from autopar.layout.mesh import Subaxis, fill_world, members_along


def test_ranks_are_in_row_major_order():
    mesh = ap.Mesh(dp=2, tp=3)
    assert mesh.coordinates(4) == (1, 1)
    assert mesh.groups(["tp"]) == [(0, 1, 2), (3, 4, 5)]
    assert mesh == ap.Mesh([[0, 1, 2], [3, 4, 5]], names=("dp", "tp"))


def test_ranks_placed_by_hand_keep_their_order():
    mesh = ap.Mesh([[3, 1], [2, 0]], names=("dp", "tp"))
    assert mesh.coordinates(1) == (0, 1)
    assert mesh.groups(["dp"]) == [(3, 2), (1, 0)]


@pytest.mark.parametrize(("world", "shape"), [(None, (1, 2)), (8, (4, 2))])
def test_an_open_size_is_what_the_world_leaves(world, shape):
    assert fill_world(ap.Mesh(dp=-1, tp=2), world).shape == shape


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ap.Mesh(), "at least one axis"),
        (lambda: ap.Mesh(dp=0), "has the size 0"),
        (lambda: ap.Mesh(dp=2.0), "has the size 2.0"),
        (lambda: ap.Mesh(dp=-1, tp=-1), "only one axis"),
        (lambda: ap.Mesh([0, 1]), "together with axis names"),
        (lambda: ap.Mesh([[0, 1], [2]], names=("a", "b")), "do not form a grid"),
        (lambda: ap.Mesh([[0, 1], [1, 2]], names=("a", "b")), "are not 0 to 3"),
        (lambda: ap.Mesh([[0, 1]], names=("a", "a")), "distinct names"),
        (lambda: ap.Mesh([[0, 1]], names=("a",)), "2 axes, but 1"),
        (lambda: ap.Mesh(dp=2).coordinates(2), "no rank 2"),
    ],
)
def test_a_bad_mesh_is_refused(make, message):
    with pytest.raises(ap.SpecError, match=message):
        make()


def test_groups_along_an_axis_that_the_mesh_lacks():
    with pytest.raises(ap.SpecError, match="no list of this mesh's axes"):
        ap.Mesh(dp=2).groups(["tp"])


def test_a_subaxis_joins_the_members_of_a_group_or_those_at_the_same_place_in_each():
    mesh, within, across = ap.Mesh(dp=6, tp=2), str(Subaxis("dp", 3)), str(Subaxis("dp", 3, across=True))
    assert mesh.groups([within]) == [(0, 2, 4), (6, 8, 10), (1, 3, 5), (7, 9, 11)]
    assert mesh.groups([across]) == [(0, 6), (2, 8), (4, 10), (1, 7), (3, 9), (5, 11)]
    assert [members_along(name, {"dp": 6}) for name in ("dp", within, across)] == [6, 3, 2]


def test_groups_along_half_an_axis_and_another():
    assert ap.Mesh(dp=4, cp=2).groups(["dp[within 2]", "cp"]) == [(0, 1, 2, 3), (4, 5, 6, 7)]
    assert ap.Mesh(cp=2, dp=4).groups(["cp", "dp[within 2]"]) == [(0, 1, 4, 5), (2, 3, 6, 7)]
