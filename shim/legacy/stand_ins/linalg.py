"""The linear algebra that `torch.linalg` replaced, with the old order of arguments and results."""

from __future__ import annotations

from collections import namedtuple
from typing import Any

import torch
from torch import Tensor

Eig = namedtuple("Eig", "eigenvalues eigenvectors")
Solve = namedtuple("Solve", "solution LU")
Lstsq = namedtuple("Lstsq", "solution QR")


def _into(out: Any, result: Any) -> Any:
    if isinstance(out, Tensor):
        return out.resize_as_(result).copy_(result)
    return result if out is None else type(result)(*map(_into, out, result))


def qr(input: Tensor, some: bool = True, *, out: Any = None) -> Any:
    return torch.linalg.qr(input, mode="reduced" if some else "complete", out=out)


def cholesky(input: Tensor, upper: bool = False, *, out: Any = None) -> Tensor:
    return torch.linalg.cholesky(input, upper=upper, out=out)


def solve(input: Tensor, A: Tensor, *, out: Any = None) -> Solve:
    factors, pivots = torch.linalg.lu_factor(A)
    return _into(out, Solve(torch.linalg.lu_solve(factors, pivots, input), factors))


def symeig(input: Tensor, eigenvectors: bool = False, upper: bool = True, *, out: Any = None) -> Eig:
    triangle = "U" if upper else "L"
    if eigenvectors:
        return _into(out, Eig(*torch.linalg.eigh(input, triangle)))
    return _into(out, Eig(torch.linalg.eigvalsh(input, triangle), input.new_empty(0)))


def eig(input: Tensor, eigenvectors: bool = False, *, out: Any = None) -> Eig:
    """Values are rows of (real, imaginary). A conjugate pair's two columns hold its first vector's two parts."""
    values, vectors = torch.linalg.eig(input)
    packed = torch.where(values.imag < 0, -vectors.imag, vectors.real) if eigenvectors else input.new_empty(0)
    return _into(out, Eig(torch.view_as_real(values), packed))


def lstsq(input: Tensor, A: Tensor, *, out: Any = None) -> Lstsq:
    """For a tall `A`, the rows below the solution hold the residual, rotated."""
    right = input[:, None] if input.dim() == 1 else input
    rows, columns = A.shape
    if rows < columns:
        return _into(out, Lstsq(torch.linalg.pinv(A) @ right, torch.geqrf(A.T)[0].T))
    factors, scales = torch.geqrf(A)
    rotated = torch.ormqr(factors, scales, right, transpose=True)
    solution = torch.linalg.solve_triangular(factors[:columns], rotated[:columns], upper=True)
    return _into(out, Lstsq(torch.cat([solution, rotated[columns:]]), factors))


def matrix_rank(input: Tensor, tol: float | None = None, symmetric: bool = False) -> Tensor:
    return torch.linalg.matrix_rank(input, atol=tol, rtol=None if tol is None else 0.0, hermitian=symmetric)


gels, gesv = lstsq, solve


def potrf(a: Tensor, upper: bool = True) -> Tensor:
    return cholesky(a, upper)


def potri(u: Tensor, upper: bool = True) -> Tensor:
    return torch.cholesky_inverse(u, upper)


def potrs(b: Tensor, u: Tensor, upper: bool = True) -> Tensor:
    return torch.cholesky_solve(b[:, None] if b.dim() == 1 else b, u, upper)


def trtrs(b: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False) -> Any:
    matrix, right = A.mT if transpose else A, b[:, None] if b.dim() == 1 else b
    return torch.linalg.solve_triangular(
        matrix, right, upper=upper != transpose, unitriangular=unitriangular
    ), A.clone()


def btrifact_with_info(A: Tensor, pivot: bool = True) -> Any:
    return tuple(torch.linalg.lu_factor_ex(A, pivot=pivot))


def btrifact(A: Tensor, *, pivot: bool = True) -> Any:
    return tuple(torch.linalg.lu_factor(A, pivot=pivot))


def btrisolve(b: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    if b.dim() < LU_data.dim():
        return btrisolve(b[..., None], LU_data, LU_pivots)[..., 0]
    return torch.linalg.lu_solve(LU_data, LU_pivots, b)
