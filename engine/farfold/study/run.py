"""Run the analyses of a study."""

from dataclasses import replace

from farfold.analyses.protocol import Study, StudyDesign, StudyResults
from farfold.evaluation.evaluator import Evaluator
from farfold.execution.runner import Runner
from farfold.study.analyses import list_enabled_analyses, list_output_names, sort_for_execution
from farfold.study.design import build_study_design
from farfold.study.report import Report


def build_study_evaluator(study: Study, design: StudyDesign, runner: Runner) -> Evaluator:
    """Return the evaluator with the models and baselines of `study`."""
    settings = study.settings
    return Evaluator(study.samples, study.models, runner, settings.seed, design.coordinates_forest, settings.diagonals)


def run_study(study: Study, fingerprint: str, runner: Runner) -> Report:
    """Run every analysis that `study` enables, and return the report."""
    design = build_study_design(study, runner)
    evaluator = build_study_evaluator(study, design, runner)
    results = StudyResults(study, design, dict.fromkeys(list_output_names()))
    for analysis in sort_for_execution(list_enabled_analyses(study)):
        results.outputs.update(analysis.run(results, evaluator))
    # The user can still modify an estimator, and it may not be picklable, so the report does not keep it.
    finished_study = replace(study, models=[model.drop_estimator() for model in study.models])
    return Report(finished_study, design, results.outputs, fingerprint)
