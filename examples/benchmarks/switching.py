"""Time switching fits against static fits of the same data, and by the number of visits."""

import argparse
import warnings

import harness

SUBJECT_COUNT = 1000


def time_fit(visits, switching, association):
    import pyrojlcm as pj

    warnings.simplefilter("ignore", pj.ConvergenceWarning)  # only one of the models is the true one
    cohort = pj.simulate("switching", SUBJECT_COUNT, 0, visits=visits)
    options = cohort.options | {"switching": switching, "association": association, "progress": False}
    formulas = cohort.formulas
    if switching is None:
        options, formulas = options | {"schedule": None}, formulas | {"membership": "~ x1"}
    data = pj.JointData(cohort.visits, **formulas)
    pj.fit(pj.simulate("two-class", 50, 0).data, G=1)  # loads the modules that are imported on first use
    return harness.time_call(pj.fit, data, **options)[1], len(cohort.visits)


def compare_with_static(association):
    seconds = {switching: time_fit(None, switching, association)[0] for switching in (None, "independent", "sticky")}
    row = {"Association": association, "Static (s)": f"{seconds[None]:.2f}"}
    return row | {
        f"{switching} (s)": f"{seconds[switching]:.1f} ({seconds[switching] / seconds[None]:.0f}x)"
        for switching in list(seconds)[1:]
    }


def measure_visit_count(visits):
    (seconds, visit_count), megabytes = harness.run_in_new_process(time_fit, visits, "independent", "effects")
    return {"Visits": visit_count, "Seconds": f"{seconds:.1f}", "Peak memory (MB)": f"{megabytes:.0f}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--visits", type=int, nargs="+", default=[18, 36, 72], help="planned for each subject")
    arguments = parser.parse_args()
    harness.use_one_core()
    print(harness.describe_platform())
    harness.print_table(map(compare_with_static, (None, "effects")))
    print()
    harness.print_table(map(measure_visit_count, arguments.visits))


if __name__ == "__main__":
    main()
