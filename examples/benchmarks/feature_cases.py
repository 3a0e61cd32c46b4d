"""The jobs that features.py times in Python, as a command, and in R.

They use only the package's public interface, so that they also run on earlier releases.
"""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import harness
import pandas as pd
import tomli_w

import pyrojlcm as pj

LANDMARK, HORIZON = 1, 2
WRITER_METHODS = {".csv": "to_csv", ".parquet": "to_parquet", ".xlsx": "to_excel", ".dta": "to_stata"}


@dataclass
class StoredCohort:
    """A simulated cohort, stored in files so that a timed process loads only what its job reads."""

    directory: Path
    formulas: dict
    options: dict

    @classmethod
    def simulate(cls, directory, scenario, subjects, seed, visits=None):
        cohort = pj.simulate(scenario, subjects, seed, visits=visits)
        directory.mkdir()
        cohort.visits.to_pickle(directory / "visits.pickle")
        defaults = {"subject": "id", "time": "time", "survival": "Surv(event_time, event) ~ 1"}
        return cls(directory, defaults | cohort.formulas, cohort.options)

    def copy_to(self, directory):
        return replace(self, directory=shutil.copytree(self.directory, directory))

    def read_table(self):
        return pd.read_pickle(self.directory / "visits.pickle")

    def ensure_data_file(self, suffix=".csv"):
        if not (path := self.directory / f"visits{suffix}").exists():
            getattr(self.read_table(), WRITER_METHODS[suffix])(
                path, **{"write_index" if suffix == ".dta" else "index": False}
            )
        return path

    def ensure_model_file(self):
        if not (path := self.directory / "model.pyrojlcm").exists():
            pj.fit(pj.JointData(self.read_table(), **self.formulas), **self.options, progress=False).save(path, True)
        return path

    def build_fit_command(self, options, suffix=".csv"):
        settings = {"visits": str(self.ensure_data_file(suffix))} | self.formulas | self.options | options
        settings = {name: "none" if value is None else value for name, value in settings.items()}
        (path := self.directory / "settings.toml").write_text(tomli_w.dumps(settings), "utf-8")
        return ["fit", "--settings", path, "--out", self.directory / "out", "--overwrite"]

    def build_r_case(self, options):
        """Return the data file, formulas and options in the format of the R scripts."""
        return {"file": str(self.ensure_data_file()), "data": self.formulas, "options": self.options | options}


@dataclass
class Feature:
    """A row of the benchmark.

    Subclasses define `build_job`, which returns the Python function to time, and `build_command`, which returns the
    command's arguments. `r_job` names the R job that the row is compared with.
    """

    name: str
    scenario: str = "linear-gate"
    options: dict = field(default_factory=dict)
    max_subjects: int = 10**9
    r_job: str | None = None

    def prepare_files(self, stored_cohort):
        """Write any files that the job reads."""


class FitFeature(Feature):
    def build_job(self, stored_cohort):
        table, options = stored_cohort.read_table(), stored_cohort.options | self.options | {"progress": False}

        def run_job():
            data = pj.JointData(table, **stored_cohort.formulas)
            fit = pj.select(data, **options).best if isinstance(options["G"], list) else pj.fit(data, **options)
            _ = fit.estimates, fit.class_probabilities
            return fit.converged

        return run_job

    def build_command(self, stored_cohort):
        return [*stored_cohort.build_fit_command(self.options), "--no-report"]

    def time_r_job(self, stored_cohort):
        if self.r_job == "JM, whole fit":
            return harness.run_r_script("jm_fits.R", stored_cohort.build_r_case({}))["seconds"]
        return harness.run_r_script("lcmm_iteration.R", stored_cohort.build_r_case(self.options))["seconds"]


class SavedModelFeature(Feature):
    def prepare_files(self, stored_cohort):
        stored_cohort.ensure_model_file()


class PredictFeature(SavedModelFeature):
    def build_job(self, stored_cohort):
        method, table = getattr(pj.load(stored_cohort.ensure_model_file()), self.name), stored_cohort.read_table()
        return lambda: len(method(table, LANDMARK, HORIZON))

    def build_command(self, stored_cohort):
        model_path, data_path = stored_cohort.ensure_model_file(), stored_cohort.ensure_data_file()
        window_flags = ["--landmark", LANDMARK, "--horizon", HORIZON]
        output_flags = ["--out", stored_cohort.directory / "table.csv", "--overwrite"]
        return [self.name.removesuffix("_risk"), model_path, data_path, *window_flags, *output_flags]


class ReportFeature(SavedModelFeature):
    def build_job(self, stored_cohort):
        fit = pj.load(stored_cohort.ensure_model_file())
        return lambda: fit.report(stored_cohort.directory / "report.html").exists()

    def build_command(self, stored_cohort):
        return stored_cohort.build_fit_command({})


class SaveFeature(SavedModelFeature):
    def build_job(self, stored_cohort):
        fit, path = pj.load(stored_cohort.ensure_model_file()), stored_cohort.directory / "copy.pyrojlcm"

        def run_job():
            fit.save(path, include_data=True)
            return pj.load(path).converged

        return run_job

    def build_command(self, stored_cohort):
        return [*stored_cohort.build_fit_command({"include_data": True}), "--no-report"]


class ReadFeature(Feature):
    def prepare_files(self, stored_cohort):
        stored_cohort.ensure_data_file(self.options["suffix"])

    def build_job(self, stored_cohort):
        return lambda: len(
            pj.JointData(stored_cohort.ensure_data_file(self.options["suffix"]), **stored_cohort.formulas)
        )

    def build_command(self, stored_cohort):
        return [*stored_cohort.build_fit_command({"G": 1}, self.options["suffix"]), "--no-report"]


LCMM_JOB = "lcmm, one iteration"
FEATURES = [
    FitFeature("neural gate, G=4", "four-class"),
    FitFeature("logistic gate, G=4", "four-class", {"gate": "logistic"}, r_job=LCMM_JOB),
    FitFeature("constant gate, G=4", "four-class", {"gate": "constant"}),
    FitFeature("neural gate", options={"gate": "neural"}),
    FitFeature("Weibull hazard", r_job=LCMM_JOB),
    FitFeature("piecewise hazard", options={"hazard": "piecewise", "hazard_knots": [2.0, 4.0, 6.0]}, r_job=LCMM_JOB),
    FitFeature("spline hazard", options={"hazard": "splines", "hazard_knots": [2.0, 4.0, 6.0]}, r_job=LCMM_JOB),
    FitFeature("spline link", options={"link": "splines", "link_knots": [6.0, 8.0, 10.0]}, r_job=LCMM_JOB),
    FitFeature("mode mle", options={"mode": "mle"}),
    FitFeature("method em", options={"method": "em"}),
    FitFeature("method svi", options={"method": "svi"}),
    FitFeature("mode bayes", options={"mode": "bayes"}, max_subjects=30_000),
    FitFeature("association", "shared-effects", r_job="JM, whole fit"),
    FitFeature("switching", "switching", max_subjects=30_000),
    FitFeature("switching, sticky", "switching", {"switching": "sticky"}, max_subjects=30_000),
    FitFeature("profiles, G=4", "profiles"),
    FitFeature("select, G=1 to 4", options={"G": [1, 2, 3, 4]}),
    PredictFeature("predict_risk"),
    PredictFeature("evaluate"),
    ReportFeature("report"),
    SaveFeature("save and load"),
    ReadFeature("read CSV", options={"suffix": ".csv"}),
    ReadFeature("read Parquet", options={"suffix": ".parquet"}),
    ReadFeature("read Stata", options={"suffix": ".dta"}),
    ReadFeature("read Excel", options={"suffix": ".xlsx"}, max_subjects=30_000),  # a worksheet has at most 2**20 rows
]
