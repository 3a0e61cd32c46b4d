"""Parameters that a cohort's design does not identify, regardless of the estimates."""

import torch
from torch import Tensor

from pyrojlcm.random_effects.marginal import sum_by_subject
from pyrojlcm.submodel.standardization import compute_orthonormal_transform

MIN_INFORMATION = 0.25  # Fisher information on a variance component, in units of one measurement's


def find_unidentified_variances(random: Tensor, subject: Tensor, diagonal: bool) -> list[tuple[int, int] | None]:
    """Return the variance components that can change together and leave every subject's covariance unchanged.

    Parameters
    ----------
    random : (row, effect)
    subject : (row,)

    Returns
    -------
    list
        (row, column) for entries of the random effects' covariance D, and None for the residual variance.
    """
    size = random.shape[1]
    if not size:
        return []
    entries = [(row, column) for row in range(size) for column in range(row + 1) if row == column or not diagonal]
    transform = compute_orthonormal_transform(random)
    # Each entry's direction in D, for orthonormal columns; QR then removes the units and the origin of time.
    loadings = torch.linalg.inv(transform).T
    directions = torch.stack([loadings[row].outer(loadings[column]) for row, column in entries])
    directions = (directions + directions.mT).flatten(1)
    basis, r_factor = torch.linalg.qr((directions / directions.norm(dim=1, keepdim=True)).T)
    columns = (random @ transform).T
    grams = torch.cat([sum_by_subject(columns * column, subject, int(subject.max()) + 1) for column in columns])
    # The inner products tr(V_a V_b) of the derivatives of Z D Z' + sigma² I, summed over the subjects.
    products = (grams @ grams.T).reshape((size,) * 4).transpose(1, 2).reshape(size**2, size**2)
    cross = basis.T @ grams.sum(1, keepdim=True)
    information = torch.cat(
        [
            torch.cat([basis.T @ products @ basis, cross], 1),
            torch.cat([cross.T, cross.new_full((1, 1), len(random))], 1),
        ]
    )
    eigenvalues, eigenvectors = torch.linalg.eigh(information)
    null_space = eigenvectors[:, eigenvalues < MIN_INFORMATION]
    if not null_space.numel():
        return []
    null_space = torch.cat([torch.linalg.solve(r_factor, null_space[:-1]), null_space[-1:]])
    is_involved = (null_space.abs() > 0.01 * null_space.abs().amax(0)).any(1)
    return [entry for entry, involved in zip([*entries, None], is_involved.tolist(), strict=True) if involved]


def find_columns_without_events(at_risk_design: Tensor, event_design: Tensor) -> list[int]:
    """Return the columns of a hazard design with a combination that is constant over the events, and not elsewhere.

    Parameters
    ----------
    at_risk_design : (row, column), the design over all follow-up
    event_design : (event, column)
    """
    scale = at_risk_design.std(0, correction=0).clamp(min=1e-300)
    centered = (event_design - event_design.mean(0)) / scale
    eigenvalues, eigenvectors = torch.linalg.eigh(centered.T @ centered)
    null_space = eigenvectors[:, eigenvalues < 1e-12 * len(event_design)]
    return (null_space.abs() > 1e-3).any(1).nonzero()[:, 0].tolist()
