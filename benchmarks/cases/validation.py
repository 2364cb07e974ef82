"""Held-out predictions of farfold's forest, against refitting the peer's forest for each training set."""

import farfold as ff
from benchmarks.case import ALL_TABLES, PLOTS_TABLE, CaseKind, TimedCall, register_case
from benchmarks.peers import make_buffered_refit_call, make_refit_call

PLOTON_RADII = "0:150km:10km"
SHORT_RADII = "0:60km:4km"


def run_buffered_loo(context, **options):
    """Run 1,000 test points with Ploton's radii on a user's table, or 100 with radii to 60 km on a generated one."""
    if context.table.is_user_table:
        design = {"radii": PLOTON_RADII}
    else:
        design = {"radii": SHORT_RADII, "repeats": 1, "within_range": False}
    return ff.buffered_loo(
        context.copy_samples(), model=context.make_forest(), baselines=False, progress=False, **design, **options
    )


def _run_cross_validation(context, folds):
    return ff.cross_validate(context.copy_samples(), folds, context.make_forest(), baselines=False, progress=False)


def _generate_buffered_calls(context, label, run_analysis):
    """Yield a call of `run_analysis`, and then the peer's refits for the test rows and radii that it chose."""
    result = None

    def run_farfold():
        nonlocal result
        result = run_analysis()

    yield TimedCall(label, run_farfold)
    test_rows = context.samples.rows.searchsorted(result.predictions["row"])
    yield make_buffered_refit_call(context, test_rows, result.predictions["radius_m"])


@register_case(CaseKind.KERNEL, "buffered_loo", tables=ALL_TABLES)
def benchmark_buffers(context):
    """Time buffered leave-one-out validation."""
    yield from _generate_buffered_calls(context, "16 radii", lambda: run_buffered_loo(context))


@register_case(CaseKind.KERNEL, "cross_validate", tables=ALL_TABLES)
def benchmark_ten_folds(context):
    """Time random 10-fold cross-validation."""
    folds = ff.random_folds(context.samples)
    yield TimedCall("10 random folds", lambda: _run_cross_validation(context, folds))
    yield make_refit_call(context, folds.split())


@register_case(CaseKind.KERNEL, tables=PLOTS_TABLE, max_row_count=30_000)
def benchmark_nndm_validation(context):
    """Time cross-validation on NNDM folds, which accept at most 50,000 rows."""
    folds = ff.nndm_folds(context.samples, context.domain)
    yield TimedCall("every row", lambda: _run_cross_validation(context, folds))
    yield make_buffered_refit_call(context, folds.labels, folds.radii_m)


@register_case(CaseKind.KERNEL, "map_accuracy", tables=("plots", "cover"))
def benchmark_map_accuracy(context):
    """Time the estimate of a map's accuracy."""
    domain = context.domain

    def run_analysis():
        return ff.map_accuracy(context.copy_samples(), domain, context.make_forest(), test_points=100, progress=False)

    yield from _generate_buffered_calls(context, "100 points", run_analysis)


@register_case(CaseKind.KERNEL, "block_sensitivity", tables=PLOTS_TABLE)
def benchmark_block_sensitivity(context):
    """Time block cross-validation at two block sizes."""
    block_sizes = [context.samples.locations.extent / divisor for divisor in (20, 8)]
    options = {"k": 3, "offsets": 1, "baselines": False, "progress": False}
    yield TimedCall(
        "2 sizes, 3 folds",
        lambda: ff.block_sensitivity(context.copy_samples(), block_sizes, model=context.make_forest(), **options),
    )
    splits = [split for size in block_sizes for split in ff.block_folds(context.samples, size, 3).split()]
    yield make_refit_call(context, splits)


def _make_study_call(context, label, **options):
    """Return a call that runs `validate` with `options` and saves the report."""
    options |= {"trees": context.tree_count, "progress": False}
    return TimedCall(label, lambda: ff.validate(context.copy_samples(), **options).save(context.make_temporary_path()))


@register_case(CaseKind.NO_PEER, "validate", tables=PLOTS_TABLE, max_row_count=30_000)
def benchmark_study(context):
    """Time running and saving a study. `validate_command` covers the largest row count, with shorter radii."""
    yield _make_study_call(context, "100 points, saved", repeats=1)


@register_case(CaseKind.NO_PEER, "load_study", tables=PLOTS_TABLE, max_row_count=30_000)
def benchmark_load_study(context):
    """Time loading a saved study. The row count is limited because a larger study is slow to create."""
    diameter = context.samples.locations.extent / 2
    report = ff.validate(context.samples, trees=1, repeats=1, radii="0,10km", diameter=diameter, progress=False)
    output_directory = context.make_temporary_path()
    report.save(output_directory)
    yield TimedCall("a saved study", lambda: ff.load_study(output_directory))


@register_case(CaseKind.NO_PEER, tables=("pixels",), max_row_count=30_000, runs_by_default=False)
def benchmark_ploton(context):
    """Time Ploton's whole design. Run it with `--trees 500 --limit 3000`."""
    yield _make_study_call(context, "the whole design", radii=PLOTON_RADII, diameter="150km")
