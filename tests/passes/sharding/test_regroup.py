import autopar as ap
from tests.support import Tensors, assert_matches_one_device, collective_counts, randn


def test_products_are_added_before_the_residual():
    def loss(model, x):
        h = x * model.scale
        return (((h @ model.a) * (h @ model.b) * (h @ model.c)) @ model.out + h).sin().sum()

    model = Tensors(scale=randn(4), a=randn(4, 6), b=randn(4, 6), c=randn(4, 6), out=randn(6, 4))
    program = assert_matches_one_device(model, loss, [(randn(3, 4),)], ap.Mesh(tp=2), {"a": (None, "tp")})
    assert collective_counts(program, "tp") == {"all_reduce": 2}
