import pytest

from tests.rules.harness import assert_promises_hold

SAMPLES = [
    "x(3, 2, 2).mT.det(), x(3, 2, 2).mT.slogdet()[1]",
    "torch.linalg.det(const(3, 2, 2)), torch.linalg.slogdet(const(3, 2, 2))[1]",
    "torch.linalg.eigvalsh(const(3, 2, 2)), torch.linalg.svdvals(const(3, 2, 4))",
    "torch.linalg.solve_ex(x(3, 2, 2), x(3, 2, 4))[0], torch.linalg.inv_ex(x(3, 2, 2))[0]",
    "torch.cholesky_inverse(const(3, 2, 2)), torch.cholesky_solve(const(3, 2, 1), const(3, 2, 2))",
    "torch.linalg.cholesky_ex(const(3, 1, 1).exp())[0], torch.linalg.matrix_exp(const(3, 2, 2))",
    "torch.linalg.lu_solve(*torch.linalg.lu_factor_ex(const(3, 2, 2))[:2], const(3, 2, 2))",
    "torch.linalg.qr(const(2, 3, 3, 2))",
    "torch.linalg.solve_triangular(const(3, 2, 2), const(3, 2, 4), upper=True)",
    "torch.fft.irfft(torch.fft.rfft(x(3, 4))), torch.fft.fft(const(3, 4, dtype=torch.complex128), dim=0)",
    "torch.linalg.solve_ex(x(3, 3, 3), x(3, 3))[0], torch.linalg.solve_triangular(x(2, 2), x(3, 2, 2), upper=True)",
    "[*torch.triangular_solve(const(3, 2, 4), const(3, 2, 2))]",
    "[*torch.linalg.eig(const(3, 2, 2)), *torch.linalg.lu(const(3, 2, 4))]",
    "torch.lu_unpack(*torch.linalg.lu_factor_ex(const(3, 2, 4))[:2])",
    "torch.linalg.pinv(x(3, 2, 4)), torch.linalg.pinv(const(3, 2, 2), atol=const(3).abs())",
    "torch.linalg.householder_product(const(3, 4, 2), const(3, 2))",
    "torch.ormqr(const(3, 4, 2), const(3, 2), const(3, 4, 2))",
]


@pytest.mark.parametrize("sample", SAMPLES)
def test_promises_hold(sample):
    assert_promises_hold(sample)
