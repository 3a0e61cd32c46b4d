"""One subject's likelihood by brute force: every class path, a dense grid of random effects, and plain NumPy."""

from itertools import product

import numpy as np
from scipy.special import softmax
from scipy.stats import norm

NODES, WEIGHTS = np.polynomial.legendre.leggauss(14)


class Oracle:
    """For markers in powers of time, Weibull hazards, a logistic gate and a schedule of 1; ``point`` is the model's."""

    def __init__(self, model, point, node_count, radius=5.6):
        self.options, self.G = model.options, model.G
        self.causes, self.terms = model.encoder.terms.causes, model.encoder.terms.markers[0].random
        self.parameters = dict(
            zip((label.key for label in model.labels), model.to_natural(point[None])[0].tolist(), strict=True)
        )
        self.origin = model.scaling["clock"]["origin"]
        axis, size = np.linspace(-radius, radius, node_count), len(self.terms)
        standard_nodes = np.array(list(product(axis, repeat=size)))
        self.weights = norm.pdf(standard_nodes).prod(1) * (axis[1] - axis[0]) ** size
        self.effects = [standard_nodes @ np.linalg.cholesky(self.build_covariance(g)).T for g in range(self.G)]

    def get_parameter(self, kind, term, g, outcome_name=None, default=0.0):
        outcome_name = "y" if kind == "longitudinal" else outcome_name
        return self.parameters.get(
            (kind, term, g + 1, outcome_name), self.parameters.get((kind, term, None, outcome_name), default)
        )

    def build_covariance(self, g):
        sd = np.array([self.get_parameter("longitudinal", f"sd({term})", g) for term in self.terms])
        upper = np.array(
            [[self.get_parameter("longitudinal", f"cor({a}, {b})", g) for b in self.terms] for a in self.terms]
        )
        return (upper + upper.T + np.eye(len(sd))) * sd * sd[:, None]

    def compute_random_terms(self, g, time):
        return self.effects[g] * time ** np.arange(len(self.terms))

    def compute_marker_mean(self, g, time):
        fixed = (
            self.get_parameter("longitudinal", "Intercept", g) + self.get_parameter("longitudinal", "time", g) * time
        )
        return fixed + self.compute_random_terms(g, time).sum(1)

    def compute_hazard(self, g, cause, row, time):
        outcome_name = self.causes[cause] if len(self.causes) > 1 else None
        scale, shape = (self.get_parameter("survival", term, g, outcome_name) for term in ("scale", "shape"))
        log_ratio = sum(self.get_parameter("survival", term, g, outcome_name) * row[term] for term in ("trt", "dose"))
        log_ratio = (
            log_ratio
            + self.get_parameter("survival", "class", g, outcome_name)
            + self.get_parameter("survival", "association", g, outcome_name) * self.compute_marker_mean(g, time)
        )
        log_ratio = log_ratio + self.compute_random_terms(g, time) @ [
            self.get_parameter("survival", f"association({z})", g, outcome_name) for z in self.terms
        ]
        return shape / scale * (time / scale) ** (shape - 1) * np.exp(log_ratio)

    def compute_survival(self, g, row, low, high):
        low = max(low, self.origin)
        if high <= low:
            return np.ones(len(self.weights))
        unit_nodes = (NODES + 1) / 2  # cubed below, which removes the Weibull hazard's singularity at 0
        points = zip(low + (high - low) * unit_nodes**3, (high - low) * 1.5 * unit_nodes**2 * WEIGHTS, strict=True)
        return np.exp(-sum(w * self.compute_hazard(g, c, row, t) for t, w in points for c in range(len(self.causes))))

    def compute_class_probs(self, row, time):
        inputs = {"Intercept": 1.0, "x": row["x"], "time": time}
        return softmax(
            [sum(self.get_parameter("membership", term, g) * x for term, x in inputs.items()) for g in range(self.G)]
        )

    def compute_path_integrands(self, visits, end, cause):
        """Return the occasions' times, and each path's integrand on the grid times the grid's weights."""
        rows = visits.to_dict("records")
        times = np.arange(rows[0]["time"], max(end - 1e-9, rows[-1]["time"] + 0.5))
        latest_rows = [[row for row in rows if row["time"] <= time][-1] for time in times]
        factors = np.empty((len(times), self.G, len(self.weights)))
        for (j, time), g in product(enumerate(times), range(self.G)):
            low, high, row = time if j else 0.0, min(end, time + 1), latest_rows[j]
            factors[j, g] = self.compute_survival(g, row, low, high)
            if row["time"] == time and not np.isnan(row["y"]):
                factors[j, g] *= norm.pdf(
                    row["y"], self.compute_marker_mean(g, time), self.get_parameter("longitudinal", "residual_sd", g)
                )
            if cause and low < end <= high:
                factors[j, g] *= self.compute_hazard(g, cause - 1, row, end)
        rate = {None: 0.0, "independent": np.inf}.get(
            self.options.switching, self.get_parameter("membership", "switching_rate", 0)
        )
        class_probs = [self.compute_class_probs(*pair) for pair in zip(latest_rows, times, strict=True)]
        retain_probability, paths = np.exp(-rate), {}
        for path in product(range(self.G), repeat=len(times)):
            transition_probs = [
                retain_probability * (path[j] == path[j - 1]) + (1 - retain_probability) * class_probs[j][path[j]]
                for j in range(1, len(times))
            ]
            if path_probability := class_probs[0][path[0]] * np.prod(transition_probs):
                paths[path] = path_probability * self.weights * factors[np.arange(len(times)), path].prod(0)
        return times, paths

    def compute_likelihood(self, visits, end, cause):
        return sum(integrand.sum() for integrand in self.compute_path_integrands(visits, end, cause)[1].values())

    def compute_entry_probability(self, visits):
        row = visits.iloc[0]
        return self.compute_class_probs(row, 0.0) @ [
            self.weights @ self.compute_survival(g, row, 0.0, row.entry) for g in range(self.G)
        ]

    def compute_risk(self, visits, landmark, horizon, cause):
        """Integrate the likelihood of the history with ``cause`` at time t over the horizon, split at integer times."""
        edges = np.unique([landmark, *np.arange(np.ceil(landmark), landmark + horizon), landmark + horizon])
        unit_points, weights = np.polynomial.legendre.leggauss(3)
        total = sum(
            weight * width / 2 * self.compute_likelihood(visits, low + width * (node + 1) / 2, cause)
            for low, width in zip(edges[:-1], np.diff(edges), strict=True)
            for node, weight in zip(unit_points, weights, strict=True)
        )
        return total / self.compute_likelihood(visits, landmark, 0)
